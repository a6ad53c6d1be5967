//! Lists the devices that work, and the GPU libraries that were found or how to get them.

use cantus::Device;

fn main() {
    let gpus = Device::gpus();
    println!("devices:");
    for device in std::iter::once(&Device::cpu(0)).chain(&gpus) {
        println!("  {device:8}{}", device.describe());
    }
    if gpus.is_empty()
        && let Err(error) = Device::cuda(0)
    {
        println!("  {error}");
    }
    println!("libraries:");
    for (name, found) in cantus::gpu_libraries() {
        println!("  {name:8}{}", found.unwrap_or_else(|error| error.to_string()));
    }
    println!("Device::best() is {}", Device::best());
}
