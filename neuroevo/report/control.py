"""The report of a run of `task=gym`, and the sentences about it that the summary and the page share."""

import math
from typing import Any

from scipy import stats

from neuroevo.control.final_test import Tested
from neuroevo.control.front import ReturnFront
from neuroevo.control.guided import GuidedLineage
from neuroevo.control.policy import Policy
from neuroevo.control.probe import Probe
from neuroevo.control.search import PolicySearch
from neuroevo.control.setup import SearchSetup
from neuroevo.optim.race import standard_error
from neuroevo.report.formats import count, counted, duration, number
from neuroevo.report.reading import Figures

KIND = "control"


def control_report(
    setup: SearchSetup,
    probe: Probe,
    search: PolicySearch,
    policy: Policy,
    tested: Tested,
    front: ReturnFront | None,
    seconds: float,
    processes: int,
) -> dict[str, Any]:
    """Build the content of report.json. `seconds` is the time of the search."""
    environment = setup.environment
    before = setup.earlier and setup.earlier.report and setup.earlier.report["search"]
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
        "net": _net_figures(setup, policy)
        | {"generation": champion.generation, "lineage": search.champion_lineage},
        "front": front
        and {
            "episodes": front.episodes,
            "steps": front.steps,
            "nets": [
                {"edges": graph.macs, "hidden": graph.n_hidden, "mean_return": mean}
                for graph, mean in front.points
            ],
        },
        "search": {
            "designers": [search.name],
            "stopped_by": search.stopped_by,
            "restarts": search.evolving.restarts,
            "generations": search.steps,
            "evaluations": search.evaluations,
            "environment_steps": search.environment_steps,
            "validation_steps": champion.steps,
            "training_steps": search.lineage_steps,
            "earlier_steps": before["environment_steps"] + before.get("earlier_steps", 0) if before else 0,
            "vectorised": probe.vectorised,
            "seconds": seconds,
            "processes": processes,
        },
    }


def _net_figures(setup: SearchSetup, policy: Policy) -> dict[str, int]:
    sizes = {"inputs": policy.observations.size, "outputs": policy.actions.size}
    if setup.module:
        return sizes | {"parameters": sum(setup.module.template.sizes)}
    graph = policy.net.graph
    return sizes | {"hidden": graph.n_hidden, "edges": graph.macs, "delayed_edges": int(graph.delayed.sum())}


def size(net: Figures) -> tuple[str, str]:
    """Return two phrases for the size of a policy's net: the main figure, and a detail."""
    if "parameters" in net:
        return counted(net["parameters"], "evolved parameter"), counted(net["inputs"], "input")
    delayed = f" ({count(net['delayed_edges'])} delayed)" * bool(net["delayed_edges"])
    return counted(net["edges"], "edge") + delayed, counted(net["hidden"], "hidden node")


def _front_lines(report: Figures) -> list[str]:
    front = report.get("front")
    if not front or len(front["nets"]) < 2:
        return []
    points = ", ".join(
        f"{number(net['mean_return'])} with {count(net['edges'])}" for net in front["nets"][::-1]
    )
    return [
        f"Pruned to fewer edges, its mean return on {count(front['episodes'])} further episodes is {points}."
    ]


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
    guided = ", after a critic had guided its mutations" * (net.get("lineage") == GuidedLineage.name)
    earlier = search.get("earlier_steps")
    random = report["task"]["random_return"]
    ending = {
        "target": "It stopped at the target; task.target_return=inf searches on.",
        "steps": "It spent its budget; task.start=THIS_RUN_DIR searches on.",
        "generations": "It ran out of generations; search.generations allows more.",
    }
    return [
        f"Returns ran from {number(test['lowest_return'])} to {number(test['highest_return'])}, and their "
        f"mean has a {interval(report)}. Random actions get about {number(random, 3)}.",
        f"The net has {' and '.join(size(net))}. "
        f"It was chosen in generation {count(net['generation'])}{guided}, with a mean return of "
        f"{number(validation['mean_return'])} on {count(validation['episodes'])} other episodes.",
        *_front_lines(report),
        *([f"It started from a policy that had taken {count(earlier)} steps."] if earlier else []),
        f"The search took {duration(search['seconds'])} for {counted(search['generations'], 'generation')} "
        f"and {counted(search['environment_steps'], 'environment step')}. {ending[search['stopped_by']]}",
        *(f"Note: {note}" for note in report["task"]["notes"]),
    ]
