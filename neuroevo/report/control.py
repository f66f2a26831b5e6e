"""The report of a run of `task=gym`, and the sentences about it that the summary and the page share."""

import math
from typing import Any

from scipy import stats

from neuroevo.control.environments import Environment
from neuroevo.control.final_test import Tested
from neuroevo.control.probe import Probe
from neuroevo.control.search import PolicySearch
from neuroevo.nets.graph import Graph
from neuroevo.optim.race import standard_error
from neuroevo.report.formats import count, counted, duration, number
from neuroevo.report.reading import Figures

KIND = "control"


def control_report(
    environment: Environment,
    probe: Probe,
    search: PolicySearch,
    graph: Graph,
    tested: Tested,
    seconds: float,
    processes: int,
) -> dict[str, Any]:
    """Build the content of report.json. `graph` is the champion, and `seconds` is the time of the search."""
    returns = tested.played.returns[0]
    champion = search.champion
    mean = float(returns.mean())
    half_width = float(stats.t.ppf(0.975, len(returns) - 1) * standard_error(returns))
    target = champion.target if math.isfinite(champion.target) else environment.spec.reward_threshold
    return {
        "task": {
            "name": environment.spec.id,
            "kind": KIND,
            "classes": [],
            "notes": tested.notes,
            "max_episode_steps": tested.time_limit,
            "random_return": probe.mean_return,
        },
        "guarantee": None,
        "test": {
            "episodes": len(returns),
            "mean_return": mean,
            "return_interval": [mean - half_width, mean + half_width],
            "lowest_return": float(returns.min()),
            "highest_return": float(returns.max()),
            "mean_steps": float(tested.played.lengths.mean()),
            "target_return": None if target is None else float(target),
            "solved": None if target is None else bool(mean >= target),
        },
        "validation": {"episodes": len(champion.returns), "mean_return": float(champion.returns.mean())},
        "net": {
            "inputs": graph.n_inputs,
            "outputs": graph.n_outputs,
            "hidden": graph.n_hidden,
            "edges": graph.macs,
            "delayed_edges": int(graph.delayed.sum()),
            "generation": champion.generation,
        },
        "search": {
            "designers": [search.name],
            "stopped_by": search.stopped_by,
            "restarts": search.restarts,
            "generations": search.steps,
            "evaluations": search.evaluations,
            "environment_steps": search.environment_steps,
            "validation_steps": champion.steps,
            "vectorised": probe.vectorised,
            "seconds": seconds,
            "processes": processes,
        },
    }


def is_control(report: Figures) -> bool:
    """Return whether a report comes from a run of `task=gym`."""
    return report["task"].get("kind") == KIND


def sentence(report: Figures) -> str:
    """Return one sentence that gives the test result."""
    test = report["test"]
    scored = (
        f"The policy has a mean return of {number(test['mean_return'])} on {count(test['episodes'])} fresh "
        f"episodes of {report['task']['name']}"
    )
    if test["solved"] is None:
        return f"{scored}."
    verb = "reaches" if test["solved"] else "misses"
    return f"{scored}, which {verb} the target of {test['target_return']:g}."


def interval(report: Figures) -> str:
    """Describe the confidence interval of the mean test return."""
    return "95% interval of " + " to ".join(map(number, report["test"]["return_interval"]))


def lines(report: Figures) -> list[str]:
    """Return the details of the summary: the returns, the net, the search, and the notes."""
    test, net, search, validation = (report[part] for part in ("test", "net", "search", "validation"))
    delayed = f" ({count(net['delayed_edges'])} delayed)" * bool(net["delayed_edges"])
    random = report["task"]["random_return"]
    ending = {
        "target": "It stopped at the target; task.target_return=inf searches on.",
        "steps": "It spent its budget; a larger task.steps searches for longer.",
        "generations": "It ran out of generations; search.generations allows more.",
    }
    return [
        f"Returns ran from {number(test['lowest_return'])} to {number(test['highest_return'])}, and their "
        f"mean has a {interval(report)}. Random actions get about {number(random, 3)}.",
        f"The net has {counted(net['edges'], 'edge')}{delayed} and {counted(net['hidden'], 'hidden node')}. "
        f"It was chosen in generation {count(net['generation'])}, with a mean return of "
        f"{number(validation['mean_return'])} on {count(validation['episodes'])} other episodes.",
        f"The search took {duration(search['seconds'])} for {counted(search['generations'], 'generation')} "
        f"and {counted(search['environment_steps'], 'environment step')}. {ending[search['stopped_by']]}",
        *(f"Note: {note}" for note in report["task"]["notes"]),
    ]
