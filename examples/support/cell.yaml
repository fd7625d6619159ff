models:
  default:
    url: http://127.0.0.1:8000/v1
    prices: {input: 0.4, output: 1.6}
