"""Builds and checks a wheel for every Linux with glibc 2.28 or later. `./dev wheel` runs it."""
