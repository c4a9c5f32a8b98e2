"""All that `lightning_ckpt` and `accelerate_ckpt` may import beside the public names. It changes with them.

`patching`, `switches` and `versions` import no torch, since launchers use them.
"""
