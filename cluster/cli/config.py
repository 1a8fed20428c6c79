"""Commands about queues.yaml: `config` and `replay`."""

from pathlib import Path
from typing import Annotated

import typer

from raykorn.cluster.cli.output import AsJson, plain, print_json, warn
from raykorn.cluster.client.api import Api
from raykorn.protocol.errors import BadInput

app = typer.Typer(help="Check, apply or show a queues.yaml.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(metavar="FILE", help="A queues.yaml, as YuniKorn takes it.")]


@app.command()
def check(file: File, as_json: AsJson = False) -> None:
    """Report every error of a file, and exit 2 if it has any. Needs no running scheduler."""
    from raykorn.protocol.queues.load import load_queues
    from raykorn.protocol.yamlfile import read_text

    try:
        queues = load_queues(read_text(file), str(file))
    except BadInput as error:
        if as_json:
            print_json({"valid": False, "errors": str(error).splitlines(), "warnings": []})
        raise
    for warning in queues.warnings:
        warn(warning)
    if as_json:
        print_json({"valid": True, "errors": [], "warnings": queues.warnings})
        return
    sizes = (f"{name} ({len(config.queues)} queues)" for name, config in queues.partitions.items())
    print(plain(f"{file} is valid: partition {', '.join(sizes)}"))


@app.command()
def apply(file: File, as_json: AsJson = False) -> None:
    """Load a file into the running scheduler, whole or not at all. Restarts keep it."""
    from raykorn.protocol.yamlfile import read_text

    upload = {"text": read_text(file), "source": plain(file)}
    result = Api.find().call("PUT", "/config", upload)
    for warning in result["warnings"]:
        warn(warning)
    if as_json:
        print_json(result)
    else:
        print("\n".join(result["changes"]) or "Nothing changed.")


@app.command()
def show(as_json: AsJson = False) -> None:
    """Print the file that is in force."""
    result = Api.find().call("GET", "/config")
    if as_json:
        print_json(result)
    else:
        print(result["text"].rstrip("\n"))


def replay(
    files: Annotated[list[Path], typer.Argument(metavar="SCENARIO...", help="JSON or YAML files.")],
    as_json: AsJson = False,
) -> None:
    """Run scenarios on the real core with a virtual clock. Exits 1 on an unmet expectation."""
    from raykorn.cluster.tools.replay import replay
    from raykorn.protocol.scenario import read_scenario

    scenarios = {str(file): read_scenario(file) for file in files}
    results = {source: replay(scenario, source) for source, scenario in scenarios.items()}
    failed = sum(1 for unmet in results.values() if unmet)
    if as_json:
        print_json(
            [{"file": f, "passed": not unmet, "unmet": unmet} for f, unmet in results.items()]
        )
    else:
        for source, unmet in results.items():
            print(plain(f"{'FAIL' if unmet else 'ok  '}  {source}"))
            for expectation in unmet:
                print(f"      {plain(expectation)}")
        print(f"{len(results) - failed} of {len(results)} scenarios hold")
    raise typer.Exit(1 if failed else 0)
