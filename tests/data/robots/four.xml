<!-- No floor, and geared torque motors in another order than the joints. -->
<mujoco>
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" armature="0.01" damping="0.1"/>
    <geom type="capsule" size="0.015" mass="0.8"/>
    <motor ctrlrange="-1 1"/>
    <default class="foot"><geom type="sphere" size="0.02" pos="0 0 -0.2" mass="0.05"/></default>
  </default>
  <worldbody>
    <body name="trunk" pos="0 0 0.5">
      <freejoint/>
      <geom type="box" size="0.2 0.07 0.04" mass="5.8"/>
      <body name="fl_thigh" pos="0.2 0.1 0">
        <joint name="fl_spread" axis="1 0 0" range="-0.6 0.6"/>
        <joint name="fl_hip" range="-1 2.5"/>
        <geom fromto="0 0 0 0 0 -0.2"/>
        <body name="fl_shin" pos="0 0 -0.2">
          <joint name="fl_knee" range="-2.6 -0.4"/>
          <geom fromto="0 0 0 0 0 -0.14" mass="0.2"/>
          <geom class="foot"/>
        </body>
      </body>
      <body name="fr_thigh" pos="0.2 -0.1 0">
        <joint name="fr_spread" axis="1 0 0" range="-0.6 0.6"/>
        <joint name="fr_hip" range="-1 2.5"/>
        <geom fromto="0 0 0 0 0 -0.2"/>
        <body name="fr_shin" pos="0 0 -0.2">
          <joint name="fr_knee" range="-2.6 -0.4"/>
          <geom fromto="0 0 0 0 0 -0.14" mass="0.2"/>
          <geom class="foot"/>
        </body>
      </body>
      <body name="hl_thigh" pos="-0.2 0.1 0">
        <joint name="hl_spread" axis="1 0 0" range="-0.6 0.6"/>
        <joint name="hl_hip" range="-1 2.5"/>
        <geom fromto="0 0 0 0 0 -0.2"/>
        <body name="hl_shin" pos="0 0 -0.2">
          <joint name="hl_knee" range="-2.6 -0.4"/>
          <geom fromto="0 0 0 0 0 -0.14" mass="0.2"/>
          <geom class="foot"/>
        </body>
      </body>
      <body name="hr_thigh" pos="-0.2 -0.1 0">
        <joint name="hr_spread" axis="1 0 0" range="-0.6 0.6"/>
        <joint name="hr_hip" range="-1 2.5"/>
        <geom fromto="0 0 0 0 0 -0.2"/>
        <body name="hr_shin" pos="0 0 -0.2">
          <joint name="hr_knee" range="-2.6 -0.4"/>
          <geom fromto="0 0 0 0 0 -0.14" mass="0.2"/>
          <geom class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="hr_knee" gear="30"/>
    <motor joint="fl_knee" gear="30"/>
    <motor joint="hl_knee" gear="30"/>
    <motor joint="fr_knee" gear="30"/>
    <motor joint="hr_spread" gear="20"/>
    <motor joint="fl_spread" gear="20"/>
    <motor joint="hl_spread" gear="20"/>
    <motor joint="fr_spread" gear="20"/>
    <motor joint="hr_hip" gear="-20"/>
    <motor joint="fl_hip" gear="-20"/>
    <motor joint="hl_hip" gear="-20"/>
    <motor joint="fr_hip" gear="-20"/>
  </actuator>
  <keyframe><key name="home" qpos="0 0 0.2 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/></keyframe>
</mujoco>
