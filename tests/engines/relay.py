"""A pytest plugin that runs the folders beside it in their environments, and reports their tests as its own.

Listing a folder's tests takes an import of its engine, so the outer run collects only one test for each process, in
test_environments.py. The inner pytest loads this plugin too and writes its reports to a file, for the outer to replay.
"""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from _pytest.mark import deselect_by_mark

FOLDERS = "tests/engines"
RUNNER = f"{FOLDERS}/test_environments.py"
_ARGUMENTS = pytest.StashKey[list[str]]()
_REPORTS = pytest.StashKey[list[dict]]()


@dataclass(frozen=True)
class Run:
    """One process. One with a label runs some of the folder's files again, with these variables."""

    environment: str
    label: str = ""
    files: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def id(self):
        return f"{self.environment}-{self.label}" if self.label else self.environment

    @property
    def suffix(self):
        return f"[{self.label}]" if self.label else ""

    def whole(self, root):
        folder = root / FOLDERS / self.environment
        return [str(folder / name) for name in self.files] or [str(folder)]

    def part_named_by(self, argument, root):
        """What this run makes of a path or node id in its folder. An id that ends in a label is for that run alone."""
        argument = argument.removesuffix(self.suffix)
        if argument.endswith(tuple(each.suffix for each in SECOND_RUNS)):
            return []
        path = Path(argument.partition("::")[0])
        if path == root / FOLDERS / self.environment:
            return self.whole(root)
        return [argument] if any(map(path.is_relative_to, self.whole(root))) else []


SECOND_RUNS = [
    Run(
        "vllm",
        "no-extension",
        ("test_drafts.py", "test_exact_counts.py", "test_overrun.py", "test_steady_cost.py", "test_worker_steps.py"),
        {"_OTEL_LLM_INFERENCE_NO_EXTENSION": "1"},
    ),
]


def runs(root):
    names = sorted(folder.name for folder in (root / FOLDERS).glob("[a-z]*/"))
    return [run for name in names for run in (Run(name), *SECOND_RUNS) if run.environment == name]


def pytest_addoption(parser):
    parser.addoption("--relay-to", help="internal: this is an engine's environment; write the reports to this file")
    parser.addoption("--relay-label", default="", help="internal: a word that -k finds in every test")


def _absolute(config, argument):
    path, *names = argument.partition("::")
    return "".join([os.path.abspath(config.invocation_params.dir / path), *names])


def _redirected(config, arguments):
    """Each argument inside a folder gives way to the tests that start its processes."""
    root, found = config.rootpath, []
    for argument in arguments:
        chosen = [run for run in runs(root) if run.part_named_by(_absolute(config, argument), root)]
        found += [f"{root / RUNNER}::test_process[{run.id}]" for run in chosen] or [argument]
    return list(dict.fromkeys(found))


def pytest_load_initial_conftests(early_config):
    # A folder's conftest.py changes the variables and the path of the process that loads it.
    options = early_config.known_args_namespace
    if not options.relay_to:
        options.file_or_dir = _redirected(early_config, options.file_or_dir)


def pytest_sessionstart(session):
    config = session.config
    if config.option.relay_to:
        config.pluginmanager.register(_Inner(config))
    else:
        config.stash[_ARGUMENTS] = [_absolute(config, argument) for argument in config.args]
        config.args = _redirected(config, config.args)
        config.pluginmanager.register(_Outer(session))


def _targets(config, run):
    root, arguments = config.rootpath, config.stash[_ARGUMENTS]
    if any(map((root / RUNNER).is_relative_to, arguments)):
        return run.whole(root)
    return [part for argument in arguments for part in run.part_named_by(argument, root)] or run.whole(root)


def execute(item, run, python, variables, scratch):
    """Fails for what no inner test's report tells: a collection error, a crash, or no tests at all."""
    config, file = item.config, scratch / "reports.jsonl"
    file.touch()
    options = {
        "--relay-to": file,
        "--relay-label": run.label,
        "--basetemp": scratch / "tests",
        "--tb": config.option.tbstyle,
        "--maxfail": config.option.maxfail or 0,
    }
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", config.option.keyword]
    command += [*(f"{name}={value}" for name, value in options.items()), *_targets(config, run)]
    result = subprocess.run(
        command, cwd=config.rootpath, env=variables | run.variables, capture_output=True, text=True, errors="replace"
    )
    # A crash may leave half a line.
    lines = [json.loads(line) for line in file.read_text().split("\n")[:-1]]
    reports = item.stash[_REPORTS] = [_labelled(line, run) for line in lines if "when" in line]
    last = lines[-1] if lines else {}
    has_failures = any(report["outcome"] == "failed" for report in reports)
    expected = pytest.ExitCode.TESTS_FAILED if has_failures else pytest.ExitCode.OK
    if result.returncode == last.get("exit") == pytest.ExitCode.NO_TESTS_COLLECTED and config.option.keyword:
        pytest.skip("-k selects none of its tests")
    if not result.returncode == last.get("exit") == expected:
        where = f" in {last['nodeid']}{run.suffix}" if "nodeid" in last else ""
        output = result.stdout[-20000:] + result.stderr[-10000:]
        pytest.fail(f"pytest ended with code {result.returncode}{where}\n{output}", pytrace=False)


def _labelled(report, run):
    path, line, name = report["location"]
    return report | {"nodeid": report["nodeid"] + run.suffix, "location": (path, line, name + run.suffix)}


class _Outer:
    def __init__(self, session):
        self._session, self._config = session, session.config

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        """Only the inner pytest knows the names that -k is about."""
        exempt = [item for item in items if self._config.option.keyword and item.nodeid.startswith(f"{RUNNER}::")]
        items[:] = [item for item in items if item not in exempt]
        yield
        deselect_by_mark(exempt, self._config)
        items += exempt

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        result = yield
        hook = self._config.hook
        for data in item.stash.get(_REPORTS, []):
            place = {"nodeid": data["nodeid"], "location": data["location"]}
            # An xdist worker sends only reports with the running item's id, so theirs is put back as they leave.
            nodeid = item.nodeid if hasattr(self._config, "workerinput") else data["nodeid"]
            data = data | {"nodeid": nodeid, "relayed_id": data["nodeid"]}
            report = hook.pytest_report_from_serializable(config=self._config, data=data)
            if report.when == "setup":
                hook.pytest_runtest_logstart(**place)
            hook.pytest_runtest_logreport(report=report)
            if report.when == "teardown":
                hook.pytest_runtest_logfinish(**place)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_report_to_serializable(self):
        data = yield
        return data | {"nodeid": data["relayed_id"]} if data and "relayed_id" in data else data

    def pytest_runtest_logreport(self, report):
        if report.when == "setup" and hasattr(report, "relayed_id"):
            self._session.testscollected += 1  # or the progress goes beyond 100%


class _Inner:
    def __init__(self, config):
        self._config = config

    def _write(self, data):
        with open(self._config.option.relay_to, "a") as file:
            print(json.dumps(data, default=repr), file=file)

    def pytest_itemcollected(self, item):
        item.extra_keyword_matches.add(self._config.option.relay_label)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        """The environment is pinned, so a test has no good reason to skip."""
        report = yield
        if report.skipped and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", f"A skip counts as a failure here. {report.longrepr[2]}"
        return report

    pytest_make_collect_report = pytest_runtest_makereport

    def pytest_runtest_logstart(self, nodeid):
        self._write({"nodeid": nodeid})

    def pytest_runtest_logreport(self, report):
        self._write(self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    def pytest_sessionfinish(self, exitstatus):
        self._write({"exit": exitstatus})
