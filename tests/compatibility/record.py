"""Records a release. From the checkout's root, with the Python that the release is installed in:

    /path/to/release/.venv/bin/python -m tests.compatibility.record COMMIT

It starts three clusters, one after the other, and writes releases/COMMIT/.
"""

import argparse
import getpass
import json
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import raykorn.cluster
from tests.compatibility import declared, observed, stored
from tests.compatibility.completeness import omissions
from tests.compatibility.driver import Driver
from tests.compatibility.interface import dumps, fields_of_value
from tests.compatibility.recordings import RELEASES, Recording

STORED = ("ray-config.yaml", "queues.yaml", "applied.yaml", "history.jsonl")


def main():
    parser = argparse.ArgumentParser(description="Record the release that this Python has.")
    parser.add_argument("commit", help="the release's commit or tag, which names the folder")
    target = RELEASES / parser.parse_args().commit
    if target.exists():
        parser.error(f"{target} exists already")
    # Not under $TMPDIR, whose name could tell who recorded it: jobs store their submitter's folder.
    with tempfile.TemporaryDirectory(prefix="raykorn-recording-", dir="/tmp") as scratch:
        draft = Recording(Path(scratch, "draft"))
        record(draft, Path(scratch))
        check_is_neutral(draft.folder)
        shutil.copytree(draft.folder, target)
    print(f"recorded in {target}")


def driver_in(folder):
    """Its environment has nothing of the user's, since tasks inherit it and runners store it."""
    folder.mkdir()
    env = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "LANG": "C.UTF-8"}
    env |= {"RAYKORN_STATE_DIR": str(folder / "state"), "PYTHONDONTWRITEBYTECODE": "1"}
    return Driver(folder, env)


def record(draft, scratch):
    interface = declared.declared_interface()

    writer = driver_in(scratch / "written")
    tokens = stored.write_state(writer)
    stopped = time.time()
    shutil.copytree(writer.folder / "state", draft.folder / "stored" / "state")
    for name in STORED:
        shutil.copy(writer.folder / name, draft.folder / "stored")

    # The release then gets the treatment that the tests give to later code.
    reader = driver_in(scratch / "reopened")
    draft.copy_to(reader.folder)

    def ask_all(questions):
        return {question: stored.ask(reader, question, tokens, stopped) for question in questions}

    answers = {"stopped": stopped, "tokens": tokens}
    answers["without a cluster"] = ask_all([*stored.SIMULATIONS, "raykorn trace core --json"])
    try:
        started = reader.up()
        topics = stored.questions(reader, stopped)
        answers["with a cluster"] = {topic: ask_all(asked) for topic, asked in topics.items()}
        jobs = stored.resume(reader)
        answers["outcomes"] = {name: stored.outcome(reader, job) for name, job in jobs.items()}
        for first, second in stored.ORDER_BY_THE_PAST:
            assert jobs[first]["started"] < jobs[second]["started"], f"{second} went first"
        interface |= observed.observe(reader)
    finally:
        ended = reader.json("down")
    interface["start-and-stop"] = {
        "raykorn up --json": fields_of_value(started),
        "raykorn down --json": fields_of_value(ended),
    }
    interface["chaos"] = observed.observe_chaos(reader)
    if missing := omissions(interface):
        sys.exit("\n".join(missing))

    (draft.folder / "answers.json").write_text(as_lines(answers) + "\n")
    (draft.folder / "interface").mkdir()
    for part, subjects in interface.items():
        (draft.folder / "interface" / f"{part}.yaml").write_text(dumps(subjects))


def as_lines(value, indent=""):
    """JSON with one line for each entry of a list, such as a job or a span."""
    whole, inner = json.dumps(value), indent + " "
    if len(whole) <= 100 or not isinstance(value, dict | list):
        return whole
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(entry) for entry in value) + f"\n{indent}]"
    lines = [f"{inner}{json.dumps(key)}: {as_lines(entry, inner)}" for key, entry in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def check_is_neutral(folder):
    """Refuses a recording that names this machine, its user, or where things are installed."""
    source = Path(raykorn.cluster.__file__).parents[1]
    private = {socket.gethostname(), getpass.getuser(), Path.home(), Path.cwd(), sys.prefix, source}
    private -= {"root", "localhost"}  # the first is also the name of a queue
    for path in (path for path in folder.rglob("*") if path.is_file()):
        for word in private:
            # A short name turns up in binary data by chance, so it must stand between delimiters.
            pattern = rb"(?<![^\s\"'=:@])%s(?![^\s\"'/:@,])" % re.escape(str(word).encode())
            if len(str(word)) > 5:
                pattern = re.escape(str(word).encode())
            if re.search(pattern, path.read_bytes()):
                sys.exit(f"{path.relative_to(folder)} contains {word}")


if __name__ == "__main__":
    main()
