"""One call of an executor, and its submission as a job."""

import contextvars
import json
import sys
import uuid
from collections.abc import Mapping
from functools import partial

import cloudpickle

from raykorn.cluster.client.api import Api, Json, current_folder
from raykorn.cluster.client.export import upload_environment
from raykorn.cluster.node.runner.exported import CALL_PYTHON
from raykorn.protocol.errors import BadInput
from raykorn.protocol.uploads import MAX_UPLOAD


class Call:
    """It is pickled at once, so what the caller changes afterwards does not reach its job."""

    def __init__(
        self, fn: object, args: object, kwargs: object, environment: Mapping[str, str]
    ) -> None:
        header = {"python": "{}.{}".format(*sys.version_info), "path": sys.path[:1]}
        self._data = json.dumps(header).encode() + b"\n" + cloudpickle.dumps((fn, args, kwargs))
        if len(self._data) > MAX_UPLOAD:
            raise BadInput(f"a call with its arguments has at most {MAX_UPLOAD // 2**20} MiB")
        self._name = str(getattr(fn, "__qualname__", type(fn).__name__))[:200]
        self._folder = current_folder()
        self._environment = environment
        self._context = contextvars.copy_context()  # it has the caller's span, the job's parent
        self._key = uuid.uuid4().hex
        self._uploads: tuple[str, str] | None = None  # the call's digest, and the environment's

    @property
    def may_have_a_job(self) -> bool:
        """Whether a submission was begun. One whose reply was lost has still made a job."""
        return self._uploads is not None

    def submit(self, api: Api, options: Json) -> str:
        """Returns the job's id. A repeat sends the same key and body, and so makes no other job."""
        job = {"command": [f"{self._name}()"], **options}
        if self._uploads is None:
            if digest := options.get("working_dir"):
                api.has_upload(digest)  # keeps the upload from being deleted as unused
            exported = {**self._environment, CALL_PYTHON: sys.executable}
            environment = upload_environment(api, job, exported)
            self._uploads = api.upload(self._data), environment
        call, environment = self._uploads
        submit = partial(api.submit, job, self._folder, call, self._key, environment=environment)
        return self._context.run(submit)["id"]
