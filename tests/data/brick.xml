<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <worldbody>
    <body name="brick">
      <freejoint/>
      <geom type="box" size="0.1 0.2 0.3" mass="1" contype="0" conaffinity="0"/>
    </body>
  </worldbody>
</mujoco>
