"""--init-from: another run's weights and statistics, as the start of a new one."""

import copy
import io
import json
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from cleanrl_utils import cli, evaluation
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.replay import Ring
from cleanrl_utils.storage import capturing, run_folder, run_spaces, walking
from cleanrl_utils.storage.attributes import Attributes
from cleanrl_utils.training import older_formats
from cleanrl_utils.training.checkpoint import Checkpoint, WarmStart

_NOT_OF_THE_POLICY = cli.ADJUSTABLE | {"env_id", "env_kwargs", "env_backend", "init_from", "checkpoint_path", "bf16"}
_NOT_OF_THE_POLICY |= {"seed", "exp_name", "preset", "total_timesteps"}


# For a script that gives `Run` no `warm_start`: what the stock scripts keep fresh.
_SIBLINGS = "ppo", "rpo"
_BOUNDS = [f"{owner}.{name}" for owner in ("policy", "actor", "target_actor") for name in ("centre", "scale")]
_BOUNDS += ["policy.low", "policy.high", "policy.menu.start", "bounds", "atoms"]
_OF_EPISODES = ["scaler.returns", "memory", "games", "latest", "own", "counts", "noise_scales", "discounted_returns"]
_OF_EPISODES += [f"explorer.{name}" for name in ("noise", "steps_to_hold", "returns", "obs", "actions")]
_STOCK = WarmStart((*_BOUNDS, *_OF_EPISODES, "adam", "actor_adam", "critic_adam"), same=("rescale_actions",))


def begin(
    args: object, algorithm: str, checkpoint: Checkpoint, choice: WarmStart | None, spaces: run_spaces.Spaces | None
) -> None:
    """Fill the checkpoint's state from the run in --init-from, or refuse it."""
    choice = choice or _STOCK._replace(algorithms=_SIBLINGS if algorithm in _SIBLINGS else ())
    source = Source(args, (algorithm, *choice.algorithms), choice.same)
    if spaces:
        run_spaces.require_fit(source.folder, spaces, "--init-from")
    source.fill(checkpoint.state, checkpoint.attributes, choice.fresh)
    frame = checkpoint.variables.frame
    source.require_same_policy(checkpoint.of_policy, frame.f_globals.get("load_policy") if frame else None)


class Source:
    """The run that a new one starts from."""

    def __init__(self, args: object, algorithms: tuple[str, ...], same: tuple[str, ...]) -> None:
        self.args = args
        self.settings = Settings.of(args)
        self.folder = str(self.settings.init_from)
        self.named = f"--init-from {self.folder}"
        config = run_folder.read_config(Path(self.folder), "--init-from")
        other = f"{self.named} was written by another algorithm's script ({config['script']})"
        require(config["algorithm"] in algorithms, other)
        own = json.loads(json.dumps(vars(args), default=str))
        theirs = cli.known_flags(type(args), config["args"])
        self.other_flags = {name: x for name, x in theirs.items() if x != own[name] and name not in _NOT_OF_THE_POLICY}
        if needed := self.needing([name for name in same if name in self.other_flags]):
            raise UserError(f"{self.named} needs {needed}")

    def needing(self, names: list[str]) -> str:
        """Those flags as the other run had them, as they are typed."""
        words = []
        for name in names:
            value = self.other_flags[name]
            if isinstance(value, bool):
                words += [cli.flag(name if value else f"no_{name}")]
            else:
                words += [cli.flag(name), *map(str, np.ravel(value))]
        return " ".join(words)

    def misfit(self, what: str) -> UserError:
        needed = self.needing([name for name, x in self.other_flags.items() if not isinstance(x, float | None)])
        remedy = f"of {needed}, give what sizes the networks" if needed else "use the same networks, or call it `fresh`"
        return UserError(f"{self.named} {what}; {remedy}")

    def fill(self, state: dict[str, Any], attributes: Attributes, kept: tuple[str, ...]) -> None:
        """`attributes` are those of `state`, and `kept` names what stays fresh."""
        places = attributes.places()
        unlearnt = [_name(route) for route, place in places.items() if _is_never_taken(place.value)]
        fresh = tuple(f"{name}." for name in (*kept, *unlearnt))
        saved = older_formats.upgraded(run_folder.read(Path(self.folder), "checkpoint", exact=True), self.settings)

        def is_taken(route: walking.Route) -> bool:
            is_mode = route[-1] in ("grad", "requires_grad", "training")
            return not is_mode and not f"{_name(route)}.".startswith(fresh)

        def merged(own: Any, theirs: Any, route: walking.Route) -> Any:
            if not is_taken(route):
                return own
            if isinstance(own, dict) and isinstance(theirs, dict):
                keys = [key for key in own | theirs if key in own or is_taken((*route, key))]
                for key in keys if route == ("modules",) else ():
                    if is_taken((key,)) and not (key in own and key in theirs):
                        raise self.misfit(f"has no {key}" if key in own else f"has a {key}, unlike this run")
                return {key: merged(own.get(key), theirs.get(key, own.get(key)), (*route, key)) for key in keys}
            if capturing.is_array(own) and capturing.is_array(theirs) and tuple(own.shape) != tuple(theirs.shape):
                raise self.misfit(f"has a {_name(route)} of shape {tuple(theirs.shape)}, not {tuple(own.shape)}")
            return theirs

        taken = {name: entry for name, entry in capturing.joined(state).items() if name in saved and is_taken((name,))}
        values = {name: merged(capturing.capture(entry), saved[name], (name,)) for name, entry in taken.items()}
        if "attributes" in saved["run"]:
            attributes.load_state_dict(saved["run"]["attributes"], lambda route: bool(route) and is_taken(route))
            attributes.require_swaps("begin the new run with that too")
        for name, entry in taken.items():
            capturing.restore(entry, values[name])
        print(f"{self.named} gives this run its {' and '.join(taken)}.")

    def require_same_policy(self, policy: Attributes, load_policy: Callable[[str, Any], Any] | None) -> None:
        """Refuse other layers, and any flag under which the script's `load_policy` would act differently."""
        saved = run_folder.read(Path(self.folder), "policy", without="state", exact=True)
        for route, kind in saved.get("attributes", {}).get("kinds", {}).items():
            own = policy.first_kinds.get(route, kind)
            both = f"has {kind} as its policy's {walking.dotted(route)}, and this script {own}"
            is_layer = kind.startswith("torch's") and own.startswith("torch's")
            require(own == kind or not is_layer, f"{self.named} {both}; use the same networks")
        names = list(self.other_flags)
        if load_policy is None or not names:
            return
        theirs = self.actions(load_policy, names)

        def differs(actions: np.ndarray | None) -> bool:
            return theirs is not None and actions is not None and not np.allclose(actions, theirs, atol=1e-5)

        if differs(self.actions(load_policy, [])):
            causes = [name for name in names if differs(self.actions(load_policy, [x for x in names if x != name]))]
            remedy = f"give {self.needing(causes or names)}"
            raise UserError(f"{self.named} would act differently under these flags; {remedy}")

    def actions(self, load_policy: Callable[[str, Any], Any], as_theirs: list[str]) -> np.ndarray | None:
        """Of the saved policy on fixed observations of many sizes, or None if the script has other weights."""
        args = copy.copy(self.args)
        vars(args).update({name: self.other_flags[name] for name in as_theirs}, evaluate=self.folder)
        with redirect_stderr(io.StringIO()), evaluation.deployed(0) as acting:
            try:
                policy = load_policy(self.folder, args)
            except UserError:
                return None
            spaces = run_spaces.of_run(self.folder)
            assert spaces
            scales = np.geomspace(0.01, 100, 128)[:, None]
            obs = (scales * np.random.default_rng(0).normal(size=(128, spaces["obs_size"]))).astype(np.float32)
            act = evaluation.Player(policy) if capturing.is_torch(policy, "nn.Module") else policy
            return np.asarray(acting(act, obs))


def _name(route: walking.Route) -> str:
    return walking.dotted(route).removeprefix("modules.")


def _is_never_taken(value: Any) -> bool:
    return isinstance(value, VectorEnv | Ring) or capturing.is_generator(value) or walking.is_optimiser(value)
