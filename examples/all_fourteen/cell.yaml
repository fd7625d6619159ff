skills: [skills.py]
models:
  default:
    url: http://127.0.0.1:8000/v1
    model: your-model
tools:
  time:
    command: [mcp-server-time]
    allow:
      - {tenants: [default], workflows: [purchase]}
