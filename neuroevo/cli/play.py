"""`neuroevo play`: writes an episode of a saved policy as an animation, a picture or a video."""

from neuroevo.cli.arguments import boolean, destination, parse, path, whole_number
from neuroevo.core.errors import InputError

USAGE = "neuroevo play run_dir=GYM_DIR output=FILE.gif|FILE.png|FILE.mp4 [seed=0]"
MARK = "Written by neuroevo play"
MARK_WITHIN = 1_000_000  # each format keeps its comment within this many bytes of its start


def main(arguments: list[str]) -> None:
    """Play one episode in the run's environment, and write its frames in the output's format."""
    optional = {"seed": whole_number, "trust_code": boolean}
    settings = parse(arguments, {"run_dir": path, "output": path}, optional, USAGE)
    output = settings["output"]
    if output.suffix.lower() not in (".gif", ".png", ".mp4"):
        raise InputError(f"output must end in .gif, .png (a row of stills) or .mp4, unlike {output}.")
    target = destination(output, MARK.encode(), within=MARK_WITHIN)

    from neuroevo.control.filming import film
    from neuroevo.control.video import writer_for
    from neuroevo.core.files import replacing, with_folder
    from neuroevo.report.formats import counted, number
    from neuroevo.runs.played import policy_and_task

    write = writer_for(output.suffix.lower())
    policy, task = policy_and_task(settings["run_dir"], settings.get("trust_code", False))
    episode = film(policy, task, settings.get("seed", 0))
    with replacing(with_folder(target)) as partial:
        write(partial, episode.frames, episode.frame_seconds, MARK)
    print(
        f"Wrote {output}: {counted(episode.steps, 'step')}, with a return of {number(episode.total_reward)}."
    )
