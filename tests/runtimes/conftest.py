from opconform.runtimes.entry import silence_telemetry

silence_telemetry()
