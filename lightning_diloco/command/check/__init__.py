"""The `check` command: tries out a bucket or a folder, or the link between a job's nodes, before a run."""

import argparse
import json
import sys
from dataclasses import asdict

from lightning_diloco.command import plan
from lightning_diloco.command.check.findings import Findings
from lightning_diloco.command.check.link import Launch, check_link
from lightning_diloco.command.check.storage import check_storage

SUMMARY = "Try out a bucket or folder, or under srun or torchrun the link between the nodes. Exits with 1 on a problem."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="where checkpoints or a run of sites are to go; omit it for the link")
    plan.add_run_arguments(parser, are_required=False)
    parser.add_argument("--json", action="store_true", help="print JSON, and the progress to stderr")


def run(options: argparse.Namespace) -> int:
    if (options.parameters is None) != (options.step_seconds is None):
        raise ValueError("Advice needs both --parameters and --step-seconds.")
    launch = None if options.path is not None else Launch.from_environment()
    if launch and launch.number is None:
        return 0  # the node's first task checks for it
    is_speaker = launch is None or launch.number == 0
    findings = Findings(sys.stderr if options.json else sys.stdout, shows_progress=is_speaker)
    speed = check_link(launch, findings) if launch else check_storage(options.path, findings)
    facts = {"ok": not findings.problems, "checks": list(map(asdict, findings.all)), "problems": findings.problems}
    facts |= findings.figures
    lines = [f"{len(findings.problems)} of {len(findings.all)} checks failed." if findings.problems else "All is well."]
    if speed and options.parameters:
        options.replicas = options.replicas or (launch.size if launch else 2)
        model = plan.cost_model_of(options, *speed, through_store=launch is None)
        facts["plan"] = predictions = plan.describe(model, {}, options)
        lines += ["", plan.render(model, predictions)]
    # Without a connection to the first node, each node must speak for itself.
    if is_speaker or findings.is_cut_off:
        print(json.dumps(facts, indent=2) if options.json else "\n".join(lines))
    return int(bool(findings.problems))
