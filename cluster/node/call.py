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


def main() -> int:
    os.set_inheritable(3, False)
    header = json.loads(sys.stdin.buffer.readline())
    sys.path[:1] = [os.getcwd(), *filter(os.path.isdir, header["path"])]
    ours = "{}.{}".format(*sys.version_info)
    try:
        if header["python"] != ours:
            raise RuntimeError(
                f"the call was made by Python {header['python']}; the node has {ours}"
            )
        function, arguments, keywords = pickle.load(sys.stdin.buffer)
        outcome, status = cloudpickle.dumps((function(*arguments, **keywords), None, "")), 0
    except BaseException as error:
        sys.stderr.write(text := traceback.format_exc())
        outcome, status = _failure(error, text), 1
    with open(3, "wb") as result:
        result.write(outcome)
    return status


def _failure(error: BaseException, text: str) -> bytes:
    try:
        pickle.loads(outcome := cloudpickle.dumps((None, error, text)))
    except Exception:  # it cannot be pickled, or not be built again from its pickle
        return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}"), text))
    return bytes(outcome)


if __name__ == "__main__":
    sys.exit(main())
