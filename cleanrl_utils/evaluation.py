"""Playing a policy for a fixed number of episodes, with video or a window, and loading a saved one."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils import _episode_log, _scripts, _spaces, _state, run_folder
from cleanrl_utils._attributes import Attributes
from cleanrl_utils.errors import require

_OF_ROBOTS = ("tracking_share", "fall_rate")


class Scores(NamedTuple):
    """Each array has an entry for each episode that was scored."""

    returns: np.ndarray
    lengths: np.ndarray
    envs: np.ndarray  # which env played it
    numbers: dict[str, np.ndarray]  # from its last `info`
    nonfinite: int = 0  # how many more were cut for a NaN or infinite value

    def extras(self) -> dict[str, float]:
        """What only some evaluations have."""
        extras: dict[str, float] = {"nonfinite_resets": self.nonfinite} if self.nonfinite else {}
        if "is_success" in self.numbers:
            extras["success_rate"] = float(np.nan_to_num(self.numbers["is_success"]).mean())
        return extras | {name: float(self.numbers[name].mean()) for name in _OF_ROBOTS if name in self.numbers}

    def summary(self) -> dict[str, float]:
        """What --evaluate prints."""
        spread = {"eval_return": float(self.returns.mean()), "eval_return_std": float(self.returns.std())}
        return spread | {"episodes": len(self.returns)} | self.extras()


class Player:
    """Calls a torch policy with arrays or tensors, hands it any action mask, and carries its memory between calls.

    A policy with memory has a `state_size`, and maps (obs, state) to (actions, state).
    """

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.state: Any = None

    def __call__(self, obs: Any, mask: np.ndarray | None = None, first: Any = False) -> Any:
        """`first` is true for the rows that begin an episode."""
        import torch

        masks = {} if mask is None else {"mask": torch.from_numpy(mask)}
        device = next(self.policy.parameters()).device
        inputs = torch.as_tensor(obs, device=device)
        with torch.no_grad():
            if hasattr(self.policy, "state_size"):
                if self.state is None or np.all(first):
                    self.state = torch.zeros(len(obs), self.policy.state_size, device=device)
                require(len(obs) == len(self.state), "the batch has changed size, so begin again with first=True")
                self.state[torch.as_tensor(first).expand(len(obs))] = 0
                actions, self.state = self.policy(inputs, self.state, **masks)
            else:
                actions = self.policy(inputs, **masks)
        return actions if torch.is_tensor(obs) else actions.cpu().numpy()


@contextmanager
def deployed(seed: int) -> Iterator[Callable[..., Any]]:
    """Yield `acting(act, *inputs)`, which puts each torch module that `act` first calls in evaluation mode.

    In here nothing is compiled, and torch's random numbers come from `seed`. Afterwards all is as it was.
    """
    if "torch" not in sys.modules:
        yield lambda act, *inputs: act(*inputs)
        return
    import torch

    from cleanrl_utils import compiling

    modes: dict[torch.nn.Module, bool] = {}

    def switch(module: torch.nn.Module, inputs: Any) -> None:
        if module not in modes:
            modes.update({part: part.training for part in module.modules() if part not in modes})
            module.eval()

    def acting(act: Callable[..., Any], *inputs: Any) -> Any:
        with nullcontext() if modes else torch.nn.modules.module.register_module_forward_pre_hook(switch):
            return act(*inputs)

    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), compiling.paused():
        torch.manual_seed(seed)
        try:
            yield acting
        finally:
            for module, training in modes.items():
                module.training = training


def _require_enough(scored: int, cut: int) -> None:
    what = f"{cut} of {scored + cut} evaluation episodes were cut for a NaN or infinite value"
    require(scored and (cut <= 1 or 19 * cut <= scored), f"{what}; {_episode_log.NONFINITE_REMEDY}")
    if cut:
        print(f"warning: {what}, and are left out of the score.", file=sys.stderr)


def play(envs: Any, act: Callable[[Any], Any], args: Any, videos: Sequence[Path] = ()) -> Scores:
    """Play --eval-episodes episodes, in rounds that count each env's first, so that short ones are not favoured.

    torch modules act in evaluation mode. The first rounds are filmed, one to each of `videos`.
    """
    if args.evaluate:
        _spaces.require_fit(args.evaluate, _spaces.of_envs(envs), "--evaluate")
    wanted = args.eval_episodes or envs.num_envs
    played: list[_episode_log.Episode] = []
    for number in range(math.ceil(wanted / envs.num_envs)):
        obs, info = envs.reset(seed=args.seed, options={"round": number})
        first = True
        playing = np.arange(envs.num_envs) < wanted - number * envs.num_envs
        finished = []
        video = videos[number] if number < len(videos) else None
        watching = envs.unwrapped.watching(video) if video or args.render else nullcontext()
        with watching as show, deployed(args.seed + number) as acting:
            while playing.any():
                if show and playing[0]:
                    show()
                more = (info.get("action_mask"), first) if isinstance(act, Player) else ()
                actions = acting(act, obs, *more)
                first = False
                obs, _, terminated, truncated, info = envs.step(actions)
                finished += [episode for episode in _episode_log.episodes(info) if playing[episode.place]]
                playing &= ~_episode_log.as_numpy(terminated | truncated)
        played += sorted(finished, key=lambda episode: episode.place)
    _require_enough(len(played), wanted - len(played))
    places, returns, lengths, numbers = zip(*played, strict=True)
    columns = {name: np.array([x.get(name, np.nan) for x in numbers]) for name in set().union(*numbers)}
    return Scores(np.array(returns), np.array(lengths), np.array(places), columns, wanted - len(played))


def videos(args: Any, each_episode: bool = False) -> list[Path]:
    """Where --evaluate films to, if it does."""
    names = [f"eval-{episode}" for episode in range(args.eval_episodes)] if each_episode else ["eval"]
    return [Path(args.evaluate, "videos", f"{name}.mp4") for name in names] if args.capture_video else []


def attributes(policy: Callable[[], Any], ignored: Iterable[Any] = ()) -> Attributes:
    """What policy.npz holds beside the `state_dict` of `policy()`."""
    return Attributes(policy, policy, ignored, learning=False)


def load(policy: Any, folder: str | None, script: str) -> None:
    """Fill `policy` from a run folder, in evaluation mode, with a warning if other code than `script` trained it."""
    _scripts.compare(Path(script), Path(str(folder)), run_folder.read_config(Path(str(folder)), "run"), resuming=False)
    with run_folder._fitting(str(folder), "policy"):
        saved = run_folder._read(Path(str(folder)), "policy", exact=True)
        if "attributes" in saved:
            own = attributes(lambda: policy)
            own.load_state_dict(saved["attributes"])
            own.require_swaps("make load_policy do that too")
        _state.restore(policy, saved["state"])
    if _state.is_torch(policy, "nn.Module"):
        policy.eval()
