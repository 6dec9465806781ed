"""The dashboard's routes. They only read: every change to a job goes through the API."""

from fastapi import APIRouter

from netlathe_service.dashboard.routes import forms, inference_requests, job, lists, sign_in, static

router = APIRouter(include_in_schema=False)
for module in (lists, job, forms, inference_requests, sign_in, static):
    router.include_router(module.router)
