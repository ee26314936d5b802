"""Showing the poses of a MuJoCo model in an MP4 or a window, and ready-made frames in a window."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cleanrl_utils import export

Pose = dict[str, Any]  # arrays by their names in MjData, such as qpos
_SECONDS_TO_CLOSE = 10


def _posed(model: Any, data: Any, pose: Pose) -> Any:
    import mujoco

    for name, value in pose.items():
        getattr(data, name)[:] = value
    mujoco.mj_forward(model, data)
    return data


def _camera(model: Any) -> int:
    """The camera called "track", or else the model's first, or else the free one."""
    names = [model.camera(index).name for index in range(model.ncam)]
    return names.index("track") if "track" in names else 0 if names else -1


def check_rendering(model: Any) -> None:
    """Draw one small frame of a MuJoCo model, so that a missing GL library is reported before training."""
    import mujoco

    with export.checking_video(), mujoco.Renderer(model, 16, 16) as renderer:
        renderer.render()


@contextmanager
def filming(model: Any, dt: float, path: Path) -> Iterator[Callable[[Pose], None]]:
    """Yield a function to call with each step's pose. The video runs in real time, at about 25 frames a second."""
    import mujoco

    data, stride, steps = mujoco.MjData(model), max(1, round(1 / (25 * dt))), 0
    size = min(480, model.vis.global_.offheight), min(640, model.vis.global_.offwidth)
    with mujoco.Renderer(model, *size) as renderer, export.video(path, 1 / (stride * dt)) as add_frame:

        def show(pose: Pose) -> None:
            nonlocal steps
            if steps % stride == 0:
                renderer.update_scene(_posed(model, data, pose), _camera(model))
                add_frame(renderer.render())
            steps += 1

        yield show


@contextmanager
def _viewer(model: Any, data: Any, on_key: Callable[[int], None] | None) -> Iterator[Any]:
    """MuJoCo's window closes in a thread of its own, which crashes if Python exits first."""
    import mujoco.viewer

    before = set(threading.enumerate())
    viewer = mujoco.viewer.launch_passive(model, data, key_callback=on_key, show_left_ui=False, show_right_ui=False)
    drawing = set(threading.enumerate()) - before
    try:
        yield viewer
    finally:
        viewer.close()
        for thread in drawing:
            thread.join(_SECONDS_TO_CLOSE)


@contextmanager
def window(model: Any, dt: float, on_key: Callable[[int], None] | None = None) -> Iterator[Callable[[Pose], None]]:
    """Yield a function to call with each step's pose. It keeps to real time, and closing the window stops the run.

    `on_key` is called, in another thread, with GLFW's code of each key that is pressed.
    """
    import mujoco

    data, due = mujoco.MjData(model), 0.0
    with _viewer(model, data, on_key) as viewer:
        if _camera(model) >= 0:
            viewer.cam.type, viewer.cam.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, _camera(model)

        def show(pose: Pose) -> None:
            nonlocal due
            if not viewer.is_running():
                raise KeyboardInterrupt
            with viewer.lock():
                _posed(model, data, pose)
            viewer.sync()
            time.sleep(max(0, due - time.monotonic()))
            due = time.monotonic() + dt

        yield show


@contextmanager
def frames_window(fps: float) -> Iterator[Callable[[Any], None]]:
    """Yield a function to call with each RGB frame. It keeps to real time, and closing the window stops the run."""
    import pygame

    os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")  # a GL context of SDL's would shut out the simulator's
    clock = pygame.time.Clock()

    def show(frame: Any) -> None:
        picture = pygame.transform.scale_by(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), 3)
        (pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())).blit(picture, (0, 0))
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        clock.tick(fps)

    pygame.display.init()
    try:
        yield show
    finally:
        pygame.display.quit()
