"""What the tests share: inputs, strategies, devices and the harness."""
