"""Ray's Jobs API, for the stock `ray job` command and `JobSubmissionClient`.

    submission   turns Ray's request into one of our jobs, which is a Ray program
    packages     keeps the working directories and modules that Ray's client uploads
    jobs         finds such a job by its submission id, and describes it in Ray's terms

The routes are in `routes/ray_jobs.py`, and `cluster/node/ray_job.py` runs the entrypoint.
"""
