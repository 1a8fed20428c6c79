"""A task's program when the job is a Python call. It is shipped to the nodes with cloudpickle.

Standard input has a line of JSON and the pickled call. Descriptor 3 gets the pickled outcome:
the value, the exception, and the exception's traceback as text.
"""

import json
import os
import pickle
import sys
import traceback

import cloudpickle

RESULT_DESCRIPTOR = 3


def main() -> int:
    os.set_inheritable(RESULT_DESCRIPTOR, False)
    header = json.loads(sys.stdin.buffer.readline())
    sys.path[:1] = [os.getcwd(), *filter(os.path.isdir, header["path"])]
    node_python = "{}.{}".format(*sys.version_info)
    try:
        if header["python"] != node_python:
            raise RuntimeError(
                f"the call was made by Python {header['python']}; the node has {node_python}"
            )
        function, arguments, keywords = pickle.load(sys.stdin.buffer)
        value = function(*arguments, **keywords)
        outcome, status = cloudpickle.dumps((value, None, "")), 0
    except BaseException as error:
        text = traceback.format_exc()
        sys.stderr.write(text)
        outcome, status = _pickle_failure(error, text), 1
    with open(RESULT_DESCRIPTOR, "wb") as result:
        result.write(outcome)
    return status


def _pickle_failure(error: BaseException, text: str) -> bytes:
    try:
        outcome = cloudpickle.dumps((None, error, text))
        pickle.loads(outcome)
    except Exception:  # the exception cannot be pickled, or cannot be unpickled
        return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}"), text))
    return bytes(outcome)


if __name__ == "__main__":
    sys.exit(main())
