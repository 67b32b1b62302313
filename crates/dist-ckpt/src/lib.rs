//! Atomic, checksummed, sharded checkpoints, and safetensors.
