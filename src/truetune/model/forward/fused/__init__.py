"""Faster forward passes for single modules. Each is installed on an instance after it matched the stock code."""
