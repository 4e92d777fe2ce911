"""A lasting workflow for each key, which gets its jobs as signals. Steps are activities, and the state is its own."""

from contextlib import asynccontextmanager
from datetime import timedelta

import job
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@activity.defn
async def step(value: int) -> int:
    return job.step(value)


@workflow.defn
class Key:
    def __init__(self):
        self.waiting, self.count = [], 0

    @workflow.signal
    def submit(self, number: int):
        self.waiting.append(number)

    @workflow.run
    async def run(self, key: str):
        while True:
            await workflow.wait_condition(lambda: self.waiting)
            value = number = self.waiting.pop(0)
            for _ in range(job.STEPS):
                value = await workflow.execute_activity(step, value, start_to_close_timeout=timedelta(minutes=1))
            self.count += 1
            job.finish(key, number, self.count)


@asynccontextmanager
async def open_engine(address):
    client = await Client.connect(address)

    def submit(key, number):
        signal = {"start_signal": "submit", "start_signal_args": [number]}
        return client.start_workflow(Key.run, key, id=key, task_queue="jobs", **signal)

    runner = UnsandboxedWorkflowRunner()  # which is also the faster
    async with Worker(client, task_queue="jobs", workflows=[Key], activities=[step], workflow_runner=runner):
        yield submit


if __name__ == "__main__":
    job.run(open_engine)
