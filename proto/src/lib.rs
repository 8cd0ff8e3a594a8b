//! The kubelet's gRPC services that a DRA driver serves, and one call of the container runtime.

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod registration {
    tonic::include_proto!("pluginregistration");
}

pub mod health {
    tonic::include_proto!("health");
}

pub mod v1 {
    tonic::include_proto!("v1");
}

pub mod v1alpha1 {
    tonic::include_proto!("v1alpha1");
}

pub mod runtime {
    tonic::include_proto!("runtime.v1");
}
