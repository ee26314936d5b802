"""Playground tasks as a user writes them: a puck on a rail, which is paid for being near a target."""

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import dm_control_suite
from mujoco_playground._src import mjx_env

RAIL = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <body name="puck">
      <joint type="slide" axis="1 0 0" damping="4"/>
      <geom size="0.05" mass="2" contype="0" conaffinity="0"/>
    </body>
  </worldbody>
  <actuator><motor joint="puck" gear="30"/></actuator>
</mujoco>
""".replace("<joint ", '<joint name="puck" ')


def default_config():
    return config_dict.create(ctrl_dt=0.02, sim_dt=0.01, episode_length=50, width=0.2)


def domain_randomize(model, keys):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=1, maxval=4))(keys)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


class Slider(mjx_env.MjxEnv):
    """Its privileged state does not begin with its state."""

    xml_path = ""
    action_size = 1

    def __init__(self, config, config_overrides=None):
        super().__init__(config, config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_string(RAIL)
        self._mjx_model = mjx.put_model(self._mj_model)

    @property
    def mj_model(self):
        return self._mj_model

    @property
    def mjx_model(self):
        return self._mjx_model

    def observe(self, data, target):
        return {
            "state": jnp.hstack([data.qpos, target]),
            "privileged_state": jnp.hstack([data.qvel, target, data.qpos]),
        }

    def reset(self, rng):
        data = mjx.make_data(self._mj_model)
        target = jax.random.uniform(rng, (1,), minval=-1)
        zero = jnp.zeros(())
        metrics = {"reward/near": zero, "half": zero, "position": data.qpos}
        return mjx_env.State(data, self.observe(data, target), zero, zero, metrics, {"target": target})

    def step(self, state, action):
        data = mjx_env.step(self.mjx_model, state.data, action, self.n_substeps)
        near = jnp.exp(-abs(data.qpos - state.info["target"])[0] / self._config.width)
        metrics = {"reward/near": near, "half": jnp.full((), 0.5), "position": data.qpos}
        return state.replace(data=data, obs=self.observe(data, state.info["target"]), reward=near, metrics=metrics)


class Repeating(Slider):
    """Its privileged state does."""

    def observe(self, data, target):
        state = jnp.hstack([data.qpos, target])
        return {"state": state, "privileged_state": jnp.hstack([state, data.qvel])}


class Unprivileged(Slider):
    def observe(self, data, target):
        return {"state": jnp.hstack([data.qpos, target])}


class Nameless(Slider):
    def observe(self, data, target):
        return {"joints": data.qpos}


class Pushed(Slider):
    """It applies a force of its own, and reads a field that no stock task does."""

    def observe(self, data, target):
        return jnp.hstack([data.qpos, data.time, data.cvel[1, 3]])

    def step(self, state, action):
        return super().step(state.replace(data=state.data.replace(qfrc_applied=jnp.full(1, 5.0))), action)


class Inquisitive(Slider):
    """It reads what only MJX has."""

    def observe(self, data, target):
        return jnp.hstack([data.qpos, data._impl.cinert[1, -1]])


dm_control_suite.register_environment("Wide", Slider, lambda: config_dict.create(**{**default_config(), "width": 9.0}))
