"""The Python clients, over HTTP and in process, and the local files that they read and write."""
