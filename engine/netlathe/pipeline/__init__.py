"""Job execution: the scheduler, the steps and their artifacts."""
