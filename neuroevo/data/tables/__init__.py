"""Reading tables as users save them, encoding their columns as floats, and building lags for forecasts."""
