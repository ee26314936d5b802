<!-- A floor and a step, position servos, knees that turn opposite ways, one arm, and a passive tail. -->
<mujoco>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" armature="0.01" damping="0.5"/>
    <geom type="capsule" size="0.03" mass="0.5"/>
    <position kp="60" kv="2" forcerange="-40 40" inheritrange="1"/>
  </default>
  <worldbody>
    <geom name="ground" type="plane" size="5 5 0.1"/>
    <geom name="step" type="box" size="0.3 0.3 0.05" pos="1 0 0.05"/>
    <body name="trunk" pos="0 0 0.7">
      <freejoint/>
      <geom type="box" size="0.06 0.1 0.12" pos="0 0 0.14" mass="6"/>
      <body name="tail" pos="-0.1 0 0.1">
        <joint name="tail" stiffness="2"/>
        <geom fromto="0 0 0 -0.1 0 0" size="0.01" mass="0.1"/>
      </body>
      <frame pos="0.1 0 0.2" euler="0 20 0">
        <body name="arm" euler="0 10 0">
          <joint name="shoulder" pos="0.01 0 0.02" range="-90 90"/>
          <geom fromto="0 0 0 0.15 0 0" size="0.015" mass="0.3"/>
        </body>
      </frame>
      <body name="left_thigh" pos="0 0.1 -0.05">
        <joint name="left_turn" axis="0 0 1" range="-40 40"/>
        <joint name="left_spread" axis="1 0 0" range="-30 30"/>
        <joint name="left_hip" range="-90 60"/>
        <geom fromto="0 0 0 0 0 -0.25" mass="1.5"/>
        <body name="left_shin" pos="0 0 -0.25">
          <joint name="left_knee" range="0 130"/>
          <geom fromto="0 0 0 0 0 -0.19"/>
          <body name="left_foot" pos="0 0 -0.25">
            <joint name="left_ankle" range="-50 50"/>
            <geom type="box" size="0.09 0.04 0.01" pos="0.02 0 -0.02"/>
          </body>
        </body>
      </body>
      <body name="right_thigh" pos="0 -0.1 -0.05">
        <joint name="right_turn" axis="0 0 1" range="-40 40"/>
        <joint name="right_spread" axis="1 0 0" range="-30 30"/>
        <joint name="right_hip" range="-90 60"/>
        <geom fromto="0 0 0 0 0 -0.25" mass="1.5"/>
        <body name="right_shin" pos="0 0 -0.25">
          <joint name="right_knee" axis="0 -1 0" range="-130 0"/>
          <geom fromto="0 0 0 0 0 -0.19"/>
          <body name="right_foot" pos="0 0 -0.25">
            <joint name="right_ankle" range="-50 50"/>
            <geom type="box" size="0.09 0.04 0.01" pos="0.02 0 -0.02"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="shoulder"/>
    <position joint="left_turn"/>
    <position joint="left_spread"/>
    <position joint="left_hip"/>
    <position joint="left_knee"/>
    <position joint="left_ankle"/>
    <position joint="right_turn"/>
    <position joint="right_spread"/>
    <position joint="right_hip"/>
    <position joint="right_knee"/>
    <position joint="right_ankle"/>
  </actuator>
  <keyframe>
    <key name="straight" qpos="0 0 0.6 1 0 0 0  0 0  0 0 0 0 0  0 0 0 0 0"/>
    <key name="bent" qpos="0 0 0.6 1 0 0 0  0 -0.9  0 0 -0.4 0.8 -0.4  0 0 -0.4 -0.8 -0.4"/>
    <key name="squat" qpos="0 0 0.6 1 0 0 0  0 0  0 0 -0.8 1.6 -0.8  0 0 -0.8 -1.6 -0.8"/>
  </keyframe>
</mujoco>
