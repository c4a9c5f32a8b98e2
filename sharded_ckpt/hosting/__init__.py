"""What `lightning_ckpt` and `accelerate_ckpt` share. It is not public: it changes with them."""
