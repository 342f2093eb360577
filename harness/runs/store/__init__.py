"""How checkpoints are stored: as JSON and safetensors, so that loading one never runs code."""
