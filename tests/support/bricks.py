"""Playground tasks with one free body, which MuJoCo compiles as "simple". A force of 1 pushes it along y."""

import jax
import jax.numpy as jnp
import mujoco
from helpers import ROOT
from mujoco import mjx
from own_tasks import Slider, default_config  # noqa: F401  (a task's config is its module's)

FILE = str(ROOT / "tests/data/brick.xml")


def domain_randomize(model, keys):
    centres = jax.vmap(lambda key: model.body_ipos.at[1, 0].set(0.1))(keys)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_ipos": 0})
    return model.tree_replace({"body_ipos": centres}), axes


class Brick(Slider):
    xml_path = FILE

    def __init__(self, config, config_overrides=None):
        super().__init__(config, config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_path(FILE)
        self.change(self._mj_model)
        self._mjx_model = mjx.put_model(self._mj_model)

    def change(self, model):
        pass

    def observe(self, data, target):
        return data.qvel

    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(data=mjx.forward(self.mjx_model, state.data))

    def step(self, state, action):
        data = mjx.step(self.mjx_model, state.data.replace(qfrc_applied=jnp.eye(6)[1]))
        return state.replace(data=data, obs=data.qvel)


class HeavierBrick(Brick):
    def change(self, model):
        model.body_mass[1] = 3


class LopsidedBrick(Brick):
    def change(self, model):
        model.body_ipos[1] = 0.1, 0, 0


class FilelessBrick(Brick):
    xml_path = ""
