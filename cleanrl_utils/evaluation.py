"""Playing a policy for a fixed number of episodes, with video or a window, and loading a saved one."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import capturing, run_folder, run_spaces, script_copies
from cleanrl_utils.storage.attributes import Attributes

NONFINITE_REMEDY = "mend the env, or clip those values with a wrapper in make_env"


class Episode(NamedTuple):
    place: int  # of its last transition, among those that `info` covers
    score: float
    length: int
    numbers: dict[str, float]  # from its last `info`


def as_numpy(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array).ravel()


def episodes(info: dict[str, Any]) -> Iterator[Episode]:
    """Those that RecordEpisodeStatistics reports, whether it wraps the vector env or each env in it."""
    final = info.get("final_info", {})
    source = info if "_episode" in info else final
    if len(places := np.flatnonzero(as_numpy(source.get("_episode", False)))):
        scores = as_numpy(source["episode"]["r"])
        lengths = as_numpy(source["episode"]["l"])
        columns = {
            name: x for name, x in final.items() if f"_{name}" in final and np.ndim(x) == 1 and x.dtype != object
        }
        known = {name: as_numpy(final[f"_{name}"]) for name in columns}
        columns = {name: as_numpy(column) for name, column in columns.items()}  # a GPU is asked once for each
        for i in places.tolist():
            numbers = {name: float(column[i]) for name, column in columns.items() if known[name][i]}
            yield Episode(i, float(scores[i]), int(lengths[i]), numbers)


class Scores(NamedTuple):
    """Each array has an entry for each episode that was scored."""

    returns: np.ndarray
    lengths: np.ndarray
    envs: np.ndarray  # which env played it
    numbers: dict[str, np.ndarray]  # from its last `info`
    nonfinite: int = 0  # how many more were cut for a NaN or infinite value
    reported: tuple[str, ...] = ()  # the `numbers` whose means are part of a result, as `envs.metadata` names them

    def extras(self) -> dict[str, float]:
        """What only some evaluations have."""
        extras: dict[str, float] = {"nonfinite_resets": self.nonfinite} if self.nonfinite else {}
        if "is_success" in self.numbers:
            extras["success_rate"] = float(np.nan_to_num(self.numbers["is_success"]).mean())
        return extras | {name: float(self.numbers[name].mean()) for name in self.reported if name in self.numbers}

    def summary(self) -> dict[str, float]:
        """What --evaluate prints."""
        spread = {"eval_return": float(self.returns.mean()), "eval_return_std": float(self.returns.std())}
        return spread | {"episodes": len(self.returns)} | self.extras()


class Player:
    """Calls a torch policy with arrays or tensors, hands it any action mask, and carries its memory between calls.

    A policy with memory has a `state_size`, and maps (obs, state) to (actions, state). It also gets the `keywords`.
    """

    def __init__(self, policy: Any, **keywords: Any) -> None:
        self.policy = policy
        self.keywords = keywords
        self.state: Any = None

    def __call__(self, obs: Any, mask: np.ndarray | None = None, first: Any = False) -> Any:
        """`first` is true for the rows that begin an episode."""
        import torch

        device = next(self.policy.parameters()).device
        keywords = self.keywords | ({} if mask is None else {"mask": torch.as_tensor(mask, device=device)})
        inputs = torch.as_tensor(obs, device=device)
        with torch.no_grad():
            if hasattr(self.policy, "state_size"):
                if self.state is None or np.all(first):
                    self.state = torch.zeros(len(obs), self.policy.state_size, device=device)
                require(len(obs) == len(self.state), "the batch has changed size, so begin again with first=True")
                self.state[torch.as_tensor(first).expand(len(obs))] = 0
                actions, self.state = self.policy(inputs, self.state, **keywords)
            else:
                actions = self.policy(inputs, **keywords)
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


def learning_refusal(wrapper: object) -> UserError:
    return UserError(
        f"the wrapper {type(wrapper).__name__} changes observations by what it saw in earlier episodes, which a saved "
        "policy would lack. Remove it, and keep the statistics in the policy"
    )


def refuse_normalising(env: Any) -> None:
    """Gymnasium's NormalizeObservation, on one env or a vector env, unless its statistics have been frozen."""
    kinds = gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation
    for layer in capturing.layers(env):
        if isinstance(layer, kinds) and layer.update_running_mean:
            raise learning_refusal(layer)


def require_enough(scored: int, cut: int) -> None:
    what = f"{cut} of {scored + cut} evaluation episodes were cut for a NaN or infinite value"
    require(scored and (cut <= 1 or 19 * cut <= scored), f"{what}; {NONFINITE_REMEDY}")
    if cut:
        print(f"warning: {what}, and are left out of the score.", file=sys.stderr)


def play(envs: Any, act: Callable[[Any], Any], args: object, videos: Sequence[Path] = ()) -> Scores:
    """Play --eval-episodes episodes, in rounds that count each env's first, so that short ones are not favoured.

    torch modules act in evaluation mode. The first rounds are filmed, one to each of `videos`.
    """
    settings = Settings.of(args)
    if settings.evaluate:
        run_spaces.require_fit(settings.evaluate, run_spaces.of_envs(envs), "--evaluate")
    wanted = settings.eval_episodes or envs.num_envs
    played: list[Episode] = []
    for number in range(math.ceil(wanted / envs.num_envs)):
        obs, info = envs.reset(seed=settings.seed, options={"round": number})
        first = True
        playing = np.arange(envs.num_envs) < wanted - number * envs.num_envs
        finished = []
        video = videos[number] if number < len(videos) else None
        watching = envs.unwrapped.watching(video) if video or settings.render else nullcontext()
        with watching as show, deployed(settings.seed + number) as acting:
            while playing.any():
                if show and playing[0]:
                    show()
                more = (info.get("action_mask"), first) if isinstance(act, Player) else ()
                actions = acting(act, obs, *more)
                first = False
                obs, _, terminated, truncated, info = envs.step(actions)
                finished += [episode for episode in episodes(info) if playing[episode.place]]
                playing &= ~as_numpy(terminated | truncated)
        played += sorted(finished, key=lambda episode: episode.place)
    require_enough(len(played), wanted - len(played))
    places, returns, lengths, numbers = zip(*played, strict=True)
    columns = {name: np.array([x.get(name, np.nan) for x in numbers]) for name in set().union(*numbers)}
    reported = envs.metadata.get("reported", ())
    return Scores(np.array(returns), np.array(lengths), np.array(places), columns, wanted - len(played), reported)


def videos(args: object, each_episode: bool = False) -> list[Path]:
    """Where --evaluate films to, if it does."""
    settings = Settings.of(args)
    names = [f"eval-{episode}" for episode in range(settings.eval_episodes)] if each_episode else ["eval"]
    return [Path(str(settings.evaluate), "videos", f"{name}.mp4") for name in names] if settings.capture_video else []


def attributes(policy: Callable[[], Any], ignored: Iterable[Any] = ()) -> Attributes:
    """What policy.npz holds beside the `state_dict` of `policy()`."""
    return Attributes(policy, policy, ignored, learning=False)


def load(policy: Any, folder: str | None, script: str) -> None:
    """Fill `policy` from a run folder, in evaluation mode, with a warning if other code than `script` trained it."""
    script_copies.compare(
        Path(script), Path(str(folder)), run_folder.read_config(Path(str(folder)), "run"), resuming=False
    )
    with run_folder.fitting(str(folder), "policy"):
        saved = run_folder.read(Path(str(folder)), "policy", exact=True)
        if "attributes" in saved:
            own = attributes(lambda: policy)
            own.load_state_dict(saved["attributes"])
            own.require_swaps("make load_policy do that too")
        capturing.restore(policy, saved["state"])
    if capturing.is_torch(policy, "nn.Module"):
        policy.eval()
