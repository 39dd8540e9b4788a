"""From a configuration to a running engine: resolve, plan, check, load, warm."""
