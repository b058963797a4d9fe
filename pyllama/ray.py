"""The Ray Serve deployments (docs/scaling-out.md)."""

from pyllama.server.ray_deployment import EngineDeployment
from pyllama.server.ray_ingress import OpenAIDeployment

__all__ = ["EngineDeployment", "OpenAIDeployment"]
