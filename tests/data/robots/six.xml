<!-- Sprawling legs, and no keyframe. -->
<mujoco>
  <default>
    <joint axis="0 1 0" range="-60 60" armature="0.003" damping="0.3"/>
    <geom type="capsule" size="0.01" mass="0.1"/>
    <position kp="12" forcerange="-5 5"/>
  </default>
  <worldbody>
    <body name="trunk" pos="0 0 0.3">
      <freejoint/>
      <geom type="box" size="0.17 0.05 0.02" mass="1.8"/>
      <body name="l0_thigh" pos="0.15 0.07 0" euler="0 0 90">
        <joint name="l0_swing" axis="0 0 1"/>
        <joint name="l0_lift"/>
        <geom fromto="0 0 0 0.12 0 0"/>
        <body name="l0_shin" pos="0.12 0 0">
          <joint name="l0_knee"/>
          <geom fromto="0 0 0 0 0 -0.14"/>
        </body>
      </body>
      <body name="l1_thigh" pos="0 0.07 0" euler="0 0 90">
        <joint name="l1_swing" axis="0 0 1"/>
        <joint name="l1_lift"/>
        <geom fromto="0 0 0 0.12 0 0"/>
        <body name="l1_shin" pos="0.12 0 0">
          <joint name="l1_knee"/>
          <geom fromto="0 0 0 0 0 -0.14"/>
        </body>
      </body>
      <body name="l2_thigh" pos="-0.15 0.07 0" euler="0 0 90">
        <joint name="l2_swing" axis="0 0 1"/>
        <joint name="l2_lift"/>
        <geom fromto="0 0 0 0.12 0 0"/>
        <body name="l2_shin" pos="0.12 0 0">
          <joint name="l2_knee"/>
          <geom fromto="0 0 0 0 0 -0.14"/>
        </body>
      </body>
      <body name="r0_thigh" pos="0.15 -0.07 0" euler="0 0 -90">
        <joint name="r0_swing" axis="0 0 1"/>
        <joint name="r0_lift"/>
        <geom fromto="0 0 0 0.12 0 0"/>
        <body name="r0_shin" pos="0.12 0 0">
          <joint name="r0_knee"/>
          <geom fromto="0 0 0 0 0 -0.14"/>
        </body>
      </body>
      <body name="r1_thigh" pos="0 -0.07 0" euler="0 0 -90">
        <joint name="r1_swing" axis="0 0 1"/>
        <joint name="r1_lift"/>
        <geom fromto="0 0 0 0.12 0 0"/>
        <body name="r1_shin" pos="0.12 0 0">
          <joint name="r1_knee"/>
          <geom fromto="0 0 0 0 0 -0.14"/>
        </body>
      </body>
      <body name="r2_thigh" pos="-0.15 -0.07 0" euler="0 0 -90">
        <joint name="r2_swing" axis="0 0 1"/>
        <joint name="r2_lift"/>
        <geom fromto="0 0 0 0.12 0 0"/>
        <body name="r2_shin" pos="0.12 0 0">
          <joint name="r2_knee"/>
          <geom fromto="0 0 0 0 0 -0.14"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="l0_swing"/>
    <position joint="l0_lift"/>
    <position joint="l0_knee"/>
    <position joint="l1_swing"/>
    <position joint="l1_lift"/>
    <position joint="l1_knee"/>
    <position joint="l2_swing"/>
    <position joint="l2_lift"/>
    <position joint="l2_knee"/>
    <position joint="r0_swing"/>
    <position joint="r0_lift"/>
    <position joint="r0_knee"/>
    <position joint="r1_swing"/>
    <position joint="r1_lift"/>
    <position joint="r1_knee"/>
    <position joint="r2_swing"/>
    <position joint="r2_lift"/>
    <position joint="r2_knee"/>
  </actuator>
</mujoco>
