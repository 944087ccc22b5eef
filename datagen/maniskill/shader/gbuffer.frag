#version 450
// Matte colours under one fixed light. SAPIEN's stock shaders cost a CPU ten seconds before their
// first frame, and its fastest one leaves untextured meshes unlit under lavapipe.

layout(set = 2, binding = 0) uniform MaterialBuffer {
  vec4 emission;
  vec4 baseColor;
  float fresnel;
  float roughness;
  float metallic;
  float transmission;
  float ior;
  float transmissionRoughness;
  int textureMask;
  int padding1;
  vec4 textureTransforms[6];
} materialBuffer;

layout(set = 2, binding = 1) uniform sampler2D colorTexture;
layout(set = 2, binding = 2) uniform sampler2D roughnessTexture;
layout(set = 2, binding = 3) uniform sampler2D normalTexture;
layout(set = 2, binding = 4) uniform sampler2D metallicTexture;
layout(set = 2, binding = 5) uniform sampler2D emissionTexture;
layout(set = 2, binding = 6) uniform sampler2D transmissionTexture;

// Unused, but SAPIEN refuses a shader without them.
struct PointLight { vec4 position; vec4 emission; };
struct DirectionalLight { vec4 direction; vec4 emission; };
struct SpotLight { vec4 position; vec4 direction; vec4 emission; };

layout(set = 3, binding = 0) uniform SceneBuffer {
  vec4 ambientLight;
  PointLight pointLights[10];
  DirectionalLight directionalLights[3];
  SpotLight spotLights[10];
  SpotLight texturedLights[1];
} sceneBuffer;

layout(location = 0) in vec3 worldNormal;

layout(location = 0) out vec4 outColor;

const vec3 TOWARDS_LIGHT = normalize(vec3(0.5, -0.3, 0.8));

void main() {
  float light = 0.3 + 0.6 * max(dot(normalize(worldNormal), TOWARDS_LIGHT), 0);
  outColor = vec4(sqrt(materialBuffer.baseColor.rgb * light), 1);
}
