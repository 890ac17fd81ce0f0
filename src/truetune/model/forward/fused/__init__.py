"""Faster forward passes for single modules. Each is put on an instance, once it has matched that instance's own."""
