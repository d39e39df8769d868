"""Sets up the OpenTelemetry SDK from the standard variables, for the program and for the reporter."""
