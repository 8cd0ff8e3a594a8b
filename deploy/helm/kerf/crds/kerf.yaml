{
  "apiVersion": "apiextensions.k8s.io/v1",
  "kind": "CustomResourceDefinition",
  "metadata": {
    "name": "gpunodes.kerf.dev"
  },
  "spec": {
    "group": "kerf.dev",
    "names": {
      "categories": [
        "kerf"
      ],
      "kind": "GpuNode",
      "plural": "gpunodes",
      "singular": "gpunode"
    },
    "scope": "Cluster",
    "versions": [
      {
        "additionalPrinterColumns": [
          {
            "jsonPath": ".status.summary.gpus",
            "name": "GPUs",
            "type": "integer"
          },
          {
            "jsonPath": ".status.summary.mig",
            "name": "MIG",
            "type": "integer"
          },
          {
            "jsonPath": ".status.summary.out",
            "name": "Out-of-service",
            "type": "integer"
          },
          {
            "jsonPath": ".status.summary.warnings",
            "name": "Warnings",
            "type": "integer"
          },
          {
            "jsonPath": ".status.summary.obstacles",
            "name": "Obstacles",
            "type": "integer"
          },
          {
            "jsonPath": ".metadata.creationTimestamp",
            "name": "Age",
            "type": "date"
          }
        ],
        "name": "v1alpha1",
        "schema": {
          "openAPIV3Schema": {
            "description": "The GPUs of the Node of the same name. Only spec.requests is for administrators to change.",
            "properties": {
              "spec": {
                "description": "The GPUs of the Node of the same name. Only spec.requests is for administrators to change.",
                "properties": {
                  "care": {
                    "additionalProperties": {
                      "properties": {
                        "repair": {
                          "description": "The whole state of a repair, so that another controller replica can resume it at any step.",
                          "nullable": true,
                          "properties": {
                            "failedResets": {
                              "format": "uint32",
                              "minimum": 0.0,
                              "type": "integer"
                            },
                            "message": {
                              "description": "Describes the current action, or what it waits for.",
                              "type": "string"
                            },
                            "notBefore": {
                              "nullable": true,
                              "type": "string"
                            },
                            "order": {
                              "description": "Identifies each Resetting and Verifying operation. The driver reports its result under the same ID.",
                              "format": "uint32",
                              "minimum": 0.0,
                              "type": "integer"
                            },
                            "reloads": {
                              "description": "The GPU's count of kernel module reloads when the step began.",
                              "format": "uint32",
                              "minimum": 0.0,
                              "type": "integer"
                            },
                            "request": {
                              "description": "The administrator's last request for a repair when the step began.",
                              "format": "int64",
                              "nullable": true,
                              "type": "integer"
                            },
                            "since": {
                              "type": "string"
                            },
                            "step": {
                              "enum": [
                                "Quarantined",
                                "Draining",
                                "Resetting",
                                "AwaitingReboot",
                                "Verifying",
                                "Returned",
                                "Retired"
                              ],
                              "type": "string"
                            },
                            "tries": {
                              "description": "The start times of the repairs in the last 24 hours.",
                              "items": {
                                "type": "string"
                              },
                              "type": "array"
                            }
                          },
                          "required": [
                            "failedResets",
                            "message",
                            "order",
                            "reloads",
                            "since",
                            "step",
                            "tries"
                          ],
                          "type": "object"
                        },
                        "rules": {
                          "default": {},
                          "properties": {
                            "backoffSeconds": {
                              "description": "The delay before a second repair in a day. It doubles each time. By default, 30.",
                              "format": "uint32",
                              "maximum": 3600.0,
                              "minimum": 0.0,
                              "nullable": true,
                              "type": "integer"
                            },
                            "evict": {
                              "description": "Which pods are evicted from a GPU that needs repair. The default, Broken, evicts the pods whose workloads the fault has stopped.",
                              "enum": [
                                "Broken",
                                "Always",
                                "Never",
                                null
                              ],
                              "nullable": true,
                              "type": "string"
                            },
                            "maxRepairs": {
                              "description": "A GPU that needs more repairs than this in a day is retired. By default, 3.",
                              "format": "uint32",
                              "maximum": 100.0,
                              "minimum": 1.0,
                              "nullable": true,
                              "type": "integer"
                            },
                            "remedies": {
                              "additionalProperties": {
                                "description": "In ascending order of severity.",
                                "enum": [
                                  "Ignore",
                                  "TellPod",
                                  "Warn",
                                  "Withhold",
                                  "Reset",
                                  "Reboot",
                                  "Replace"
                                ],
                                "type": "string"
                              },
                              "description": "The action for each fault code, such as {xid-109: TellPod, inforom: Withhold}.",
                              "maxProperties": 256,
                              "type": "object",
                              "x-kubernetes-validations": [
                                {
                                  "message": "a symptom is xid-N, or one of inforom, imex, slow, unreadable, contested, fabric, ecc, remap-pending, reset-advised, reset-needed, hung, check-failed, reboot-needed, bus-reset, off-bus, remap-failed",
                                  "rule": "self.all(name, name in [\"inforom\", \"imex\", \"slow\", \"unreadable\", \"contested\", \"fabric\", \"ecc\", \"remap-pending\", \"reset-advised\", \"reset-needed\", \"hung\", \"check-failed\", \"reboot-needed\", \"bus-reset\", \"off-bus\", \"remap-failed\"] || name.matches('^xid-[1-9][0-9]{0,3}$'))"
                                }
                              ]
                            },
                            "reportOnly": {
                              "description": "Failed GPUs are still taken out of service, but nothing is evicted, reset or rebooted without an administrator's request.",
                              "nullable": true,
                              "type": "boolean"
                            }
                          },
                          "type": "object"
                        },
                        "uuid": {
                          "description": "The GPU to which `repair` applies.",
                          "nullable": true,
                          "type": "string"
                        }
                      },
                      "type": "object"
                    },
                    "description": "Written by the controller, by GPU index: health rules and repair state.",
                    "maxProperties": 64,
                    "type": "object"
                  },
                  "plans": {
                    "additionalProperties": {
                      "properties": {
                        "mig": {
                          "type": "boolean"
                        },
                        "offers": {
                          "items": {
                            "pattern": "^(whole|share(-\\d{1,9})(-\\d{1,3})(-\\d{1,9})|mig(-\\d{1,9}){2})$",
                            "type": "string"
                          },
                          "type": "array"
                        },
                        "rules": {
                          "default": {},
                          "description": "The policies' rules at the time when the GPU was last idle.",
                          "properties": {
                            "allowReset": {
                              "description": "Lets Kerf reset an idle GPU to change its mode, which Ampere needs.",
                              "nullable": true,
                              "type": "boolean"
                            },
                            "coresOversubscription": {
                              "description": "The shares' cores may add up to this percentage.",
                              "format": "uint32",
                              "maximum": 1000.0,
                              "minimum": 100.0,
                              "nullable": true,
                              "type": "integer"
                            },
                            "excluded": {
                              "description": "Publishes no device of the GPU, and never changes its mode.",
                              "nullable": true,
                              "type": "boolean"
                            },
                            "maxSharers": {
                              "description": "The maximum number of concurrent shares. By default there is no limit.",
                              "format": "uint32",
                              "maximum": 10000.0,
                              "minimum": 1.0,
                              "nullable": true,
                              "type": "integer"
                            },
                            "memoryOversubscription": {
                              "description": "Shares may add up to this percentage of the memory. Above 100, one share can exhaust another's memory.",
                              "format": "uint32",
                              "maximum": 1000.0,
                              "minimum": 100.0,
                              "nullable": true,
                              "type": "integer"
                            },
                            "migLayout": {
                              "description": "A fixed list of profiles to publish, such as [3g.40gb, 2g.20gb, 1g.10gb].",
                              "items": {
                                "pattern": "^\\d+g\\.\\d+gb([-+][a-z.]+)*$",
                                "type": "string"
                              },
                              "maxItems": 8,
                              "minItems": 1,
                              "nullable": true,
                              "type": "array"
                            },
                            "modes": {
                              "description": "Compute is for whole GPUs and shares. By default, both.",
                              "items": {
                                "enum": [
                                  "Compute",
                                  "MIG"
                                ],
                                "type": "string"
                              },
                              "maxItems": 2,
                              "minItems": 1,
                              "nullable": true,
                              "type": "array"
                            },
                            "reservedMemory": {
                              "description": "Memory that is not available to shares, such as 2Gi.",
                              "nullable": true,
                              "pattern": "^(0|\\d{1,9}(\\.\\d{1,3})?[MG]i?)$",
                              "type": "string"
                            }
                          },
                          "type": "object"
                        },
                        "uuid": {
                          "description": "The GPU to which the plan applies.",
                          "type": "string"
                        }
                      },
                      "required": [
                        "mig",
                        "offers",
                        "uuid"
                      ],
                      "type": "object"
                    },
                    "default": {},
                    "description": "Written by the controller, by GPU index. A GPU without a plan is published in its current mode.",
                    "type": "object"
                  },
                  "requests": {
                    "additionalProperties": {
                      "description": "An administrator's requests for one GPU.",
                      "properties": {
                        "cordon": {
                          "description": "The GPU gets no new claims, and Kerf does not access it once it is idle.",
                          "nullable": true,
                          "type": "boolean"
                        },
                        "drill": {
                          "description": "Each new value raises a synthetic fatal fault, which evicts the GPU's pods.",
                          "format": "int64",
                          "nullable": true,
                          "type": "integer"
                        },
                        "repair": {
                          "description": "Each new value requests a reset, once the GPU's pods have finished.",
                          "format": "int64",
                          "nullable": true,
                          "type": "integer"
                        }
                      },
                      "type": "object"
                    },
                    "description": "Written by administrators, by GPU index.",
                    "maxProperties": 64,
                    "type": "object",
                    "x-kubernetes-validations": [
                      {
                        "message": "name each GPU by its index alone, as in \"3\"",
                        "rule": "self.all(index, index.matches('^(0|[1-9][0-9]{0,3})$'))"
                      }
                    ]
                  }
                },
                "type": "object"
              },
              "status": {
                "nullable": true,
                "properties": {
                  "features": {
                    "description": "The optional DRA features that the cluster has enabled.",
                    "properties": {
                      "consumableCapacity": {
                        "type": "boolean"
                      },
                      "deviceTaints": {
                        "type": "boolean"
                      },
                      "minorVersion": {
                        "description": "The `y` of Kubernetes `1.y`.",
                        "format": "uint32",
                        "minimum": 0.0,
                        "type": "integer"
                      },
                      "partitionableDevices": {
                        "type": "boolean"
                      }
                    },
                    "required": [
                      "consumableCapacity",
                      "deviceTaints",
                      "minorVersion",
                      "partitionableDevices"
                    ],
                    "type": "object"
                  },
                  "gpuDirect": {
                    "description": "The GPUDirect features whose devices this node gives to containers.",
                    "items": {
                      "enum": [
                        "gdrcopy",
                        "storage"
                      ],
                      "type": "string"
                    },
                    "type": "array"
                  },
                  "gpus": {
                    "additionalProperties": {
                      "description": "One physical GPU.",
                      "properties": {
                        "addressingMode": {
                          "type": "string"
                        },
                        "architecture": {
                          "type": "string"
                        },
                        "brand": {
                          "type": "string"
                        },
                        "computeCapability": {
                          "description": "Reads NVIDIA's spellings (`580.105.08`, `535.54`) and displays as strict semver.",
                          "type": "string"
                        },
                        "driver": {
                          "properties": {
                            "cudaVersion": {
                              "description": "Reads NVIDIA's spellings (`580.105.08`, `535.54`) and displays as strict semver.",
                              "type": "string"
                            },
                            "version": {
                              "description": "Reads NVIDIA's spellings (`580.105.08`, `535.54`) and displays as strict semver.",
                              "type": "string"
                            }
                          },
                          "required": [
                            "cudaVersion",
                            "version"
                          ],
                          "type": "object"
                        },
                        "hasUnifiedMemory": {
                          "description": "Whether the GPU has no video memory, as on GB10. `memory` is then the node's, and the GPU is never shared.",
                          "type": "boolean"
                        },
                        "linkGroup": {
                          "description": "The lowest index among this GPU and the GPUs that it reaches by NVLink.",
                          "format": "uint32",
                          "minimum": 0.0,
                          "type": "integer"
                        },
                        "memory": {
                          "description": "What workloads can use: the total less the NVIDIA driver's reserve, in whole MiB.",
                          "format": "uint64",
                          "minimum": 0.0,
                          "type": "integer"
                        },
                        "mig": {
                          "nullable": true,
                          "properties": {
                            "enabled": {
                              "type": "boolean"
                            },
                            "instances": {
                              "items": {
                                "properties": {
                                  "placement": {
                                    "properties": {
                                      "profile": {
                                        "format": "uint32",
                                        "minimum": 0.0,
                                        "type": "integer"
                                      },
                                      "start": {
                                        "format": "uint32",
                                        "minimum": 0.0,
                                        "type": "integer"
                                      }
                                    },
                                    "required": [
                                      "profile",
                                      "start"
                                    ],
                                    "type": "object"
                                  },
                                  "uuid": {
                                    "description": "Absent while the GPU instance has no compute instance, so that CUDA cannot use it.",
                                    "nullable": true,
                                    "type": "string"
                                  }
                                },
                                "required": [
                                  "placement"
                                ],
                                "type": "object"
                              },
                              "type": "array"
                            },
                            "isReadOnly": {
                              "description": "Whether a hypervisor owns the mode and the instances, as in a vGPU guest.",
                              "type": "boolean"
                            },
                            "needsReset": {
                              "description": "Whether the mode changes only at a reset of the GPU, as on Ampere.",
                              "type": "boolean"
                            },
                            "profiles": {
                              "items": {
                                "properties": {
                                  "engines": {
                                    "additionalProperties": {
                                      "format": "uint32",
                                      "minimum": 0.0,
                                      "type": "integer"
                                    },
                                    "description": "Engine counts by capacity name.",
                                    "type": "object"
                                  },
                                  "id": {
                                    "description": "NVML's profile ID, whose meaning differs between GPU models.",
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  },
                                  "memory": {
                                    "format": "uint64",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  },
                                  "most": {
                                    "description": "The maximum number of instances of this profile on one GPU.",
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  },
                                  "multiprocessors": {
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  },
                                  "name": {
                                    "description": "Such as `1g.10gb`.",
                                    "type": "string"
                                  },
                                  "slots": {
                                    "description": "The number of consecutive memory slices that an instance occupies, beginning at one of `starts`.",
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  },
                                  "starts": {
                                    "items": {
                                      "format": "uint32",
                                      "minimum": 0.0,
                                      "type": "integer"
                                    },
                                    "type": "array"
                                  }
                                },
                                "required": [
                                  "engines",
                                  "id",
                                  "memory",
                                  "most",
                                  "multiprocessors",
                                  "name",
                                  "slots",
                                  "starts"
                                ],
                                "type": "object"
                              },
                              "type": "array"
                            }
                          },
                          "required": [
                            "enabled",
                            "instances",
                            "needsReset",
                            "profiles"
                          ],
                          "type": "object"
                        },
                        "minor": {
                          "description": "The N of `/dev/nvidiaN`. It can change whenever the kernel module loads.",
                          "format": "uint32",
                          "minimum": 0.0,
                          "type": "integer"
                        },
                        "obstacle": {
                          "description": "Why the GPU's MIG mode cannot be changed as planned.",
                          "nullable": true,
                          "type": "string"
                        },
                        "pci": {
                          "description": "A GPU's location in the node's PCI topology.",
                          "properties": {
                            "address": {
                              "description": "A PCI address as the kernel writes it, such as `0000:3b:00.0`.",
                              "type": "string"
                            },
                            "numaNode": {
                              "format": "uint32",
                              "minimum": 0.0,
                              "nullable": true,
                              "type": "integer"
                            },
                            "root": {
                              "description": "The root complex, as `pci<domain>:<bus>`.",
                              "type": "string"
                            }
                          },
                          "required": [
                            "address",
                            "root"
                          ],
                          "type": "object"
                        },
                        "productName": {
                          "type": "string"
                        },
                        "uuid": {
                          "description": "A GPU's UUID, such as `GPU-2fa81118-5a5f-aa66-7660-471eed407181`.",
                          "type": "string"
                        }
                      },
                      "required": [
                        "addressingMode",
                        "architecture",
                        "brand",
                        "computeCapability",
                        "driver",
                        "linkGroup",
                        "memory",
                        "minor",
                        "pci",
                        "productName",
                        "uuid"
                      ],
                      "type": "object"
                    },
                    "type": "object"
                  },
                  "hasOpenRuntime": {
                    "description": "NVIDIA's container runtime is installed, and would give any pod the GPUs that it names.",
                    "type": "boolean"
                  },
                  "health": {
                    "additionalProperties": {
                      "properties": {
                        "faults": {
                          "items": {
                            "properties": {
                              "detail": {
                                "type": "string"
                              },
                              "partition": {
                                "description": "The MIG instance to which the fault is confined.",
                                "nullable": true,
                                "properties": {
                                  "profile": {
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  },
                                  "start": {
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  }
                                },
                                "required": [
                                  "profile",
                                  "start"
                                ],
                                "type": "object"
                              },
                              "remedy": {
                                "description": "In ascending order of severity.",
                                "enum": [
                                  "Ignore",
                                  "TellPod",
                                  "Warn",
                                  "Withhold",
                                  "Reset",
                                  "Reboot",
                                  "Replace"
                                ],
                                "type": "string"
                              },
                              "since": {
                                "type": "string"
                              },
                              "symptom": {
                                "description": "Identifies a kind of fault, such as `xid-79`. A code that this release does not know is a warning.",
                                "type": "string"
                              },
                              "treated": {
                                "default": false,
                                "description": "The GPU has been reset since the fault, and has not yet been verified.",
                                "type": "boolean"
                              }
                            },
                            "required": [
                              "remedy",
                              "since",
                              "symptom"
                            ],
                            "type": "object"
                          },
                          "type": "array"
                        },
                        "history": {
                          "description": "The most recent resolved faults, oldest first.",
                          "items": {
                            "properties": {
                              "detail": {
                                "type": "string"
                              },
                              "partition": {
                                "description": "The MIG instance to which the fault is confined.",
                                "nullable": true,
                                "properties": {
                                  "profile": {
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  },
                                  "start": {
                                    "format": "uint32",
                                    "minimum": 0.0,
                                    "type": "integer"
                                  }
                                },
                                "required": [
                                  "profile",
                                  "start"
                                ],
                                "type": "object"
                              },
                              "remedy": {
                                "description": "In ascending order of severity.",
                                "enum": [
                                  "Ignore",
                                  "TellPod",
                                  "Warn",
                                  "Withhold",
                                  "Reset",
                                  "Reboot",
                                  "Replace"
                                ],
                                "type": "string"
                              },
                              "since": {
                                "type": "string"
                              },
                              "symptom": {
                                "description": "Identifies a kind of fault, such as `xid-79`. A code that this release does not know is a warning.",
                                "type": "string"
                              },
                              "treated": {
                                "default": false,
                                "description": "The GPU has been reset since the fault, and has not yet been verified.",
                                "type": "boolean"
                              }
                            },
                            "required": [
                              "remedy",
                              "since",
                              "symptom"
                            ],
                            "type": "object"
                          },
                          "type": "array"
                        },
                        "memory": {
                          "format": "uint64",
                          "minimum": 0.0,
                          "nullable": true,
                          "type": "integer"
                        },
                        "model": {
                          "description": "This and `memory` are from NVML's last description of the GPU.",
                          "nullable": true,
                          "type": "string"
                        },
                        "outcome": {
                          "description": "The result of the controller's last repair operation.",
                          "nullable": true,
                          "properties": {
                            "message": {
                              "type": "string"
                            },
                            "order": {
                              "format": "uint32",
                              "minimum": 0.0,
                              "type": "integer"
                            },
                            "result": {
                              "enum": [
                                "Done",
                                "Blocked",
                                "Failed"
                              ],
                              "type": "string"
                            }
                          },
                          "required": [
                            "order",
                            "result"
                          ],
                          "type": "object"
                        },
                        "reloads": {
                          "default": 0,
                          "description": "How often the NVIDIA kernel module has been reloaded, including by reboots.",
                          "format": "uint32",
                          "minimum": 0.0,
                          "type": "integer"
                        },
                        "served": {
                          "default": {},
                          "description": "The administrator's requests that the driver has processed.",
                          "properties": {
                            "cordon": {
                              "description": "The GPU gets no new claims, and Kerf does not access it once it is idle.",
                              "nullable": true,
                              "type": "boolean"
                            },
                            "drill": {
                              "description": "Each new value raises a synthetic fatal fault, which evicts the GPU's pods.",
                              "format": "int64",
                              "nullable": true,
                              "type": "integer"
                            },
                            "repair": {
                              "description": "Each new value requests a reset, once the GPU's pods have finished.",
                              "format": "int64",
                              "nullable": true,
                              "type": "integer"
                            }
                          },
                          "type": "object"
                        },
                        "state": {
                          "default": "Healthy",
                          "enum": [
                            "Healthy",
                            "Warning",
                            "Degraded",
                            "Suspect",
                            "Cordoned",
                            "Withheld",
                            "Quarantined",
                            "Retired"
                          ],
                          "type": "string"
                        },
                        "uuid": {
                          "description": "Absent if NVML has never described the GPU.",
                          "nullable": true,
                          "type": "string"
                        }
                      },
                      "type": "object"
                    },
                    "default": {},
                    "description": "Includes the GPUs that NVML cannot describe.",
                    "type": "object"
                  },
                  "observedGeneration": {
                    "description": "The node's ResourceSlices publish no device that this generation of the spec omits.",
                    "format": "int64",
                    "type": "integer"
                  },
                  "summary": {
                    "additionalProperties": {
                      "format": "uint32",
                      "minimum": 0.0,
                      "type": "integer"
                    },
                    "type": "object"
                  }
                },
                "required": [
                  "features",
                  "gpus",
                  "observedGeneration",
                  "summary"
                ],
                "type": "object"
              }
            },
            "required": [
              "spec"
            ],
            "title": "GpuNode",
            "type": "object"
          }
        },
        "served": true,
        "storage": true,
        "subresources": {
          "status": {}
        }
      }
    ]
  }
}
---
{
  "apiVersion": "apiextensions.k8s.io/v1",
  "kind": "CustomResourceDefinition",
  "metadata": {
    "name": "gpupolicies.kerf.dev"
  },
  "spec": {
    "group": "kerf.dev",
    "names": {
      "categories": [
        "kerf"
      ],
      "kind": "GpuPolicy",
      "plural": "gpupolicies",
      "singular": "gpupolicy"
    },
    "scope": "Cluster",
    "versions": [
      {
        "additionalPrinterColumns": [
          {
            "jsonPath": ".spec.modes",
            "name": "Modes",
            "type": "string"
          },
          {
            "jsonPath": ".spec.migLayout",
            "name": "Layout",
            "type": "string"
          },
          {
            "jsonPath": ".spec.excluded",
            "name": "Excluded",
            "type": "boolean"
          },
          {
            "jsonPath": ".metadata.creationTimestamp",
            "name": "Age",
            "type": "date"
          }
        ],
        "name": "v1alpha1",
        "schema": {
          "openAPIV3Schema": {
            "description": "Rules for some GPUs. Where policies set the same rule, the last by name wins. A GPU applies changes when it is idle.",
            "properties": {
              "spec": {
                "properties": {
                  "allowReset": {
                    "description": "Lets Kerf reset an idle GPU to change its mode, which Ampere needs.",
                    "nullable": true,
                    "type": "boolean"
                  },
                  "coresOversubscription": {
                    "description": "The shares' cores may add up to this percentage.",
                    "format": "uint32",
                    "maximum": 1000.0,
                    "minimum": 100.0,
                    "nullable": true,
                    "type": "integer"
                  },
                  "excluded": {
                    "description": "Publishes no device of the GPU, and never changes its mode.",
                    "nullable": true,
                    "type": "boolean"
                  },
                  "health": {
                    "description": "Unlike the other rules, these apply at once.",
                    "nullable": true,
                    "properties": {
                      "backoffSeconds": {
                        "description": "The delay before a second repair in a day. It doubles each time. By default, 30.",
                        "format": "uint32",
                        "maximum": 3600.0,
                        "minimum": 0.0,
                        "nullable": true,
                        "type": "integer"
                      },
                      "evict": {
                        "description": "Which pods are evicted from a GPU that needs repair. The default, Broken, evicts the pods whose workloads the fault has stopped.",
                        "enum": [
                          "Broken",
                          "Always",
                          "Never",
                          null
                        ],
                        "nullable": true,
                        "type": "string"
                      },
                      "maxRepairs": {
                        "description": "A GPU that needs more repairs than this in a day is retired. By default, 3.",
                        "format": "uint32",
                        "maximum": 100.0,
                        "minimum": 1.0,
                        "nullable": true,
                        "type": "integer"
                      },
                      "remedies": {
                        "additionalProperties": {
                          "description": "In ascending order of severity.",
                          "enum": [
                            "Ignore",
                            "TellPod",
                            "Warn",
                            "Withhold",
                            "Reset",
                            "Reboot",
                            "Replace"
                          ],
                          "type": "string"
                        },
                        "description": "The action for each fault code, such as {xid-109: TellPod, inforom: Withhold}.",
                        "maxProperties": 256,
                        "type": "object",
                        "x-kubernetes-validations": [
                          {
                            "message": "a symptom is xid-N, or one of inforom, imex, slow, unreadable, contested, fabric, ecc, remap-pending, reset-advised, reset-needed, hung, check-failed, reboot-needed, bus-reset, off-bus, remap-failed",
                            "rule": "self.all(name, name in [\"inforom\", \"imex\", \"slow\", \"unreadable\", \"contested\", \"fabric\", \"ecc\", \"remap-pending\", \"reset-advised\", \"reset-needed\", \"hung\", \"check-failed\", \"reboot-needed\", \"bus-reset\", \"off-bus\", \"remap-failed\"] || name.matches('^xid-[1-9][0-9]{0,3}$'))"
                          }
                        ]
                      },
                      "reportOnly": {
                        "description": "Failed GPUs are still taken out of service, but nothing is evicted, reset or rebooted without an administrator's request.",
                        "nullable": true,
                        "type": "boolean"
                      }
                    },
                    "type": "object"
                  },
                  "maxSharers": {
                    "description": "The maximum number of concurrent shares. By default there is no limit.",
                    "format": "uint32",
                    "maximum": 10000.0,
                    "minimum": 1.0,
                    "nullable": true,
                    "type": "integer"
                  },
                  "memoryOversubscription": {
                    "description": "Shares may add up to this percentage of the memory. Above 100, one share can exhaust another's memory.",
                    "format": "uint32",
                    "maximum": 1000.0,
                    "minimum": 100.0,
                    "nullable": true,
                    "type": "integer"
                  },
                  "migLayout": {
                    "description": "A fixed list of profiles to publish, such as [3g.40gb, 2g.20gb, 1g.10gb].",
                    "items": {
                      "pattern": "^\\d+g\\.\\d+gb([-+][a-z.]+)*$",
                      "type": "string"
                    },
                    "maxItems": 8,
                    "minItems": 1,
                    "nullable": true,
                    "type": "array"
                  },
                  "modes": {
                    "description": "Compute is for whole GPUs and shares. By default, both.",
                    "items": {
                      "enum": [
                        "Compute",
                        "MIG"
                      ],
                      "type": "string"
                    },
                    "maxItems": 2,
                    "minItems": 1,
                    "nullable": true,
                    "type": "array"
                  },
                  "reservedMemory": {
                    "description": "Memory that is not available to shares, such as 2Gi.",
                    "nullable": true,
                    "pattern": "^(0|\\d{1,9}(\\.\\d{1,3})?[MG]i?)$",
                    "type": "string"
                  },
                  "selector": {
                    "default": {},
                    "description": "Without a selector, the policy applies to every GPU.",
                    "properties": {
                      "indices": {
                        "items": {
                          "format": "uint32",
                          "maximum": 1023.0,
                          "minimum": 0.0,
                          "type": "integer"
                        },
                        "minItems": 1,
                        "nullable": true,
                        "type": "array"
                      },
                      "models": {
                        "description": "One of these, such as A100, is a word or words of its product name, in any case.",
                        "items": {
                          "minLength": 1,
                          "type": "string"
                        },
                        "minItems": 1,
                        "nullable": true,
                        "type": "array"
                      },
                      "nodeLabels": {
                        "additionalProperties": {
                          "type": "string"
                        },
                        "description": "The GPU's node has all of these labels.",
                        "nullable": true,
                        "type": "object"
                      },
                      "uuids": {
                        "items": {
                          "pattern": "^GPU-[-0-9a-f]{36}$",
                          "type": "string"
                        },
                        "minItems": 1,
                        "nullable": true,
                        "type": "array"
                      }
                    },
                    "type": "object"
                  }
                },
                "type": "object",
                "x-kubernetes-validations": [
                  {
                    "message": "a migLayout needs MIG among the modes",
                    "rule": "!has(self.migLayout) || !has(self.modes) || 'MIG' in self.modes"
                  }
                ]
              }
            },
            "required": [
              "spec"
            ],
            "title": "GpuPolicy",
            "type": "object"
          }
        },
        "served": true,
        "storage": true
      }
    ]
  }
}
