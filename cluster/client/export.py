"""`--export`: whether a job gets the submitter's environment, and sending it if so."""

import os
from collections.abc import Mapping

from raykorn.cluster.client.api import Api, Json, is_on
from raykorn.cluster.node.runner import exported

MIN_TOKEN_LENGTH = 16  # real ones are longer, and a shorter text could occur by chance


def is_exported(api: Api, job: Json) -> bool:
    if job.get("export") is None:
        return (defaults := api.defaults()) is not None and defaults.export
    return is_on(job["export"])


def upload_environment(api: Api, job: Json, environ: Mapping[str, str] = os.environ) -> str:
    """The digest for the submission's `environment`, or nothing if the job does not export."""
    if not is_exported(api, job):
        return ""
    # A token may have been copied under any name, or into a header.
    tokens = (api.token, os.environ.get("RAYKORN_TOKEN", "").strip())
    secrets = [token for token in tokens if len(token) >= MIN_TOKEN_LENGTH]
    withheld = defaults.withheld if (defaults := api.defaults()) else ()
    env = {
        name: value
        for name, value in exported.exportable(dict(environ)).items()
        if name not in withheld and not any(secret in value for secret in secrets)
    }
    return api.upload_once(exported.encode(env))
