"""A real PostgreSQL server of a test's own, which asks for a password."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import psycopg

from tests.support import eventually, missing, reserved_port

PASSWORD = "pass word/0f@the:journal"


def programs():
    """Debian keeps them off the PATH."""
    debian = ":".join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    initdb = shutil.which("initdb", path=f"{debian}:{os.environ['PATH']}")
    return Path(initdb).parent if initdb else missing("PostgreSQL")


class Postgres:
    def __init__(self, host="127.0.0.1"):
        self.host, self.port = host, reserved_port()
        self._programs = programs()
        self._temporary = tempfile.TemporaryDirectory(prefix="raykorn-postgres-", dir="/tmp")
        self._folder = Path(self._temporary.name)
        self._numbers = count(1)
        self._process = None
        self._as_user = {}
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        options = ["--auth=scram-sha-256", "--pwfile=password", "-U", "raykorn", "-E", "UTF8"]
        assert (
            self._run("initdb", "-D", "data", "--no-sync", "--locale=C.UTF-8", *options).wait() == 0
        )
        with (self._folder / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet scram-sha-256\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        self._temporary.cleanup()

    def _run(self, program, *arguments):
        with (self._folder / "log").open("a") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(
                command, cwd=self._folder, stdout=log, stderr=log, **self._as_user
            )

    def start(self):
        self._process = self._run(
            "postgres", "-D", "data", "-h", self.host, "-p", str(self.port), "-k", ""
        )

        def answers():
            assert self._process.poll() is None, (self._folder / "log").read_text()
            with suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")

        eventually(answers)

    def crash(self):
        """It stops with no checkpoint, and so has to recover from its log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def frozen(self):
        server = psutil.Process(self._process.pid)
        server.suspend()
        processes = [server, *server.children()]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def sql(self, statement, database="postgres"):
        where = {"host": self.host, "port": self.port, "dbname": database, "user": "raykorn"}
        with closing(psycopg.connect(**where, password=PASSWORD, autocommit=True)) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, options=""):
        """Its URL, without the password."""
        name = f"test{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return f"postgresql://raykorn@{self.host}:{self.port}/{name}"


def with_password(url):
    escaped = PASSWORD.replace("/", "%2F").replace("@", "%40").replace(" ", "%20")
    return url.replace("raykorn@", f"raykorn:{escaped}@")


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
