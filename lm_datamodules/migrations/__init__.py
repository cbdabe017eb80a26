"""Every released format, turned into today's once, at loading. No other code knows an older one."""
