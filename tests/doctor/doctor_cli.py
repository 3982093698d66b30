"""Runs the doctor's binary, as a user would."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("MOEFERRY_DOCTOR", REPOSITORY / "build/dev/bin/moeferry-doctor")).resolve()
BARE_ENVIRONMENT = {"PATH": os.environ["PATH"]}


def tool(*names):
    """The first of these programs that is installed. A missing one fails the test: it is never skipped."""
    for name in names:
        if path := shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
            return path
    raise RuntimeError(f"the doctor's tests need {' or '.join(names)}")


def run(*arguments, env=None, stdin=b"", wrapper=(), binary=BINARY, **options):
    command = [str(word) for word in (*wrapper, binary, *arguments)]
    environment = BARE_ENVIRONMENT | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.run(command, env=environment, input=stdin, capture_output=True, timeout=60, **options)


@dataclass
class Report:
    status: int
    json: dict
    stderr: str

    def __getitem__(self, key):
        return self.json[key]

    def ids(self, severity):
        return {each["id"] for each in self.json["findings"] if each["severity"] == severity}

    @property
    def errors(self):
        return self.ids("error")

    @property
    def warnings(self):
        return self.ids("warning")

    def finding(self, name):
        (found,) = (each for each in self.json["findings"] if each["id"] == name)
        return found

    def evidence(self, name):
        return "\n".join(
            line for each in self.json["findings"] if each["id"] == name for line in each["evidence"]
        )

    @property
    def libraries(self):
        return {each["path"]: each for each in self.json["libs"]["libraries"]}

    @property
    def resolution(self):
        return self.json["libs"]["resolutions"][0]

    def assert_passes(self):
        assert (self.status, self.errors, self["verdict"]) == (0, set(), "pass"), self.json["findings"]

    def assert_fails(self, *errors):
        assert (self.status, self.errors, self["verdict"]) == (1, set(errors), "fail"), self.json["findings"]

    def assert_unusable(self, text):
        assert (self.status, self["verdict"]) == (2, "unusable"), self.json
        assert text in (self.json.get("error") or self.evidence("input.unreadable"))


def doctor(command, *arguments, **options):
    result = run(command, "--json", *arguments, **options)
    report = Report(result.returncode, json.loads(result.stdout), result.stderr.decode(errors="replace"))
    for finding in report.json.get("findings", []):
        assert finding["message"] and finding["evidence"] and finding["fix"], finding
    return report
