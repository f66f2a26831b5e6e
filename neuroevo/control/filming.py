"""Playing one episode of a policy, and keeping the frames that its environment draws."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from neuroevo.control.checks import single_numbers
from neuroevo.control.environments import Environment
from neuroevo.control.policy import Policy
from neuroevo.control.task import GymTask
from neuroevo.core.errors import InputError
from neuroevo.core.targets import said

USUAL_RATE = 30  # steps a second, for an environment that does not say
MAX_RATE = 30  # frames a second
MAX_FRAMES = 600  # a longer episode keeps fewer frames a second
MAX_SIDE = 480  # pixels


class Film(NamedTuple):
    """An episode, and evenly spaced frames of it."""

    frames: list[Image.Image]
    frame_seconds: float
    steps: int
    total_reward: float


def film(policy: Policy, task: GymTask, seed: int) -> Film:
    """Play the episode of this seed. `task.max_episode_steps` must be set."""
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        os.environ.setdefault("MUJOCO_GL", "egl")  # by default, MuJoCo would try to open a window
    environment = Environment.of(task)
    name = environment.spec.id
    if environment.spaces != policy.spaces:
        raise InputError(f"The spaces of {name} have changed since this policy was evolved.")
    if "rgb_array" not in environment.render_modes:
        raise InputError(f"{name} cannot draw itself. Give it the render mode rgb_array.")

    import gymnasium

    spec = replace(environment.spec, kwargs=environment.spec.kwargs | {"render_mode": "rgb_array"})
    with environment.reporting_errors():
        env = gymnasium.make(spec, disable_env_checker=True)
    with closing(env):
        rate = env.metadata.get("render_fps") or USUAL_RATE
        stride = int(np.ceil(rate / MAX_RATE))
        with environment.reporting_errors():
            observation, _ = env.reset(seed=seed)
        frames = [_frame(env, name)]
        state = None
        total = 0.0
        steps = 0
        ended = False
        while not ended:
            action, state = policy.act(observation, state)
            with environment.reporting_errors():
                observation, reward, terminated, truncated, _ = env.step(action)
                total += float(single_numbers([reward], "the reward")[0])
            steps += 1
            ended = bool(terminated or truncated)
            if steps % stride == 0:
                frames.append(_frame(env, name))
            if len(frames) > MAX_FRAMES:
                frames = frames[::2]
                stride *= 2
    size = [side + side % 2 for side in frames[0].size]  # a video needs frames of one size, with even sides
    frames = [frame.resize((size[0], size[1])) for frame in frames]
    return Film(frames, stride / rate, steps, total)


def _frame(env: Any, name: str) -> Image.Image:
    try:
        pixels = np.asarray(env.render())
        if pixels.dtype.kind == "f" and pixels.max() <= 1:
            pixels = 255 * pixels
        frame = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
    except Exception as error:  # the user's environment, or a library that draws for it, may raise anything
        hint = " Without a display, MuJoCo needs the system's EGL library." * ("mujoco" in sys.modules)
        raise InputError(f"{name} could not draw a frame: {said(error)}.{hint}") from error
    frame.thumbnail((MAX_SIDE, MAX_SIDE))
    return frame
