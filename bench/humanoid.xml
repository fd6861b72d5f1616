<!-- 27 degrees of freedom: a free chest, three in the spine, six in a leg and three in an arm. -->
<mujoco model="humanoid">
  <default>
    <joint type="hinge" armature="0.015"/>
    <geom type="capsule" size="0.045" contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="chest" pos="0 0 1.4">
      <freejoint/>
      <geom fromto="0 -0.09 0 0 0.09 0" size="0.1"/>
      <geom type="sphere" pos="0.01 0 0.24" size="0.1"/>
      <body name="belly" pos="0 0 -0.22">
        <joint axis="0 0 1"/>
        <joint axis="0 1 0"/>
        <geom fromto="0 -0.05 0 0 0.05 0" size="0.08"/>
        <body name="hips" pos="0 0 -0.17">
          <joint axis="1 0 0"/>
          <geom fromto="0 -0.08 0 0 0.08 0" size="0.085"/>
          <body name="left thigh" pos="0 0.09 -0.06">
            <joint axis="1 0 0"/>
            <joint axis="0 0 1"/>
            <joint axis="0 1 0"/>
            <geom fromto="0 0 0 0 0 -0.38" size="0.065"/>
            <body name="left calf" pos="0 0 -0.43">
              <joint axis="0 1 0"/>
              <geom fromto="0 0 0 0 0 -0.36"/>
              <body name="left foot" pos="0 0 -0.42">
                <joint axis="0 1 0"/>
                <joint axis="1 0 0"/>
                <geom type="box" pos="0.05 0 -0.03" size="0.12 0.045 0.025"/>
              </body>
            </body>
          </body>
          <body name="right thigh" pos="0 -0.09 -0.06">
            <joint axis="1 0 0"/>
            <joint axis="0 0 1"/>
            <joint axis="0 1 0"/>
            <geom fromto="0 0 0 0 0 -0.38" size="0.065"/>
            <body name="right calf" pos="0 0 -0.43">
              <joint axis="0 1 0"/>
              <geom fromto="0 0 0 0 0 -0.36"/>
              <body name="right foot" pos="0 0 -0.42">
                <joint axis="0 1 0"/>
                <joint axis="1 0 0"/>
                <geom type="box" pos="0.05 0 -0.03" size="0.12 0.045 0.025"/>
              </body>
            </body>
          </body>
        </body>
      </body>
      <body name="left arm" pos="0 0.22 0.05">
        <joint axis="1 0 0"/>
        <joint axis="0 1 0"/>
        <geom fromto="0 0 0 0 0.02 -0.27"/>
        <body name="left forearm" pos="0 0.02 -0.3">
          <joint axis="0 1 0"/>
          <geom fromto="0 0 0 0.03 0 -0.32" size="0.035"/>
        </body>
      </body>
      <body name="right arm" pos="0 -0.22 0.05">
        <joint axis="1 0 0"/>
        <joint axis="0 1 0"/>
        <geom fromto="0 0 0 0 -0.02 -0.27"/>
        <body name="right forearm" pos="0 -0.02 -0.3">
          <joint axis="0 1 0"/>
          <geom fromto="0 0 0 0.03 0 -0.32" size="0.035"/>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>
