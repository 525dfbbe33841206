"""Video VAEs, independent of any host.

A host's file translates an encoder or decoder (a "coder") into a list of `steps` made of `layers`. `chunks`, `clips`
and `tiles` bound the memory, and `single_conv` serves the families that have only their convolutions replaced.
`sharding` splits the steps across a process group. The `wan_` files hold what all of Wan's hosts share.
"""
