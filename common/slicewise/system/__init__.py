"""The process that slicewise runs in: its console, and its libraries' telemetry."""
