//! Lists the devices and the GPU libraries, and says why any is not used.

use cantus::Device;

fn main() {
    let cpu = Device::cpu(0);
    println!("devices:\n  {cpu:8}{}", cpu.describe());
    // With no GPU, the error for the first says what is missing.
    for index in 0..Device::cuda_count().max(1) {
        match Device::cuda(index) {
            Ok(gpu) => println!("  {gpu:8}{}", gpu.describe()),
            Err(error) => println!("  {error}"),
        }
    }
    println!("libraries:");
    for (name, found) in cantus::gpu_libraries() {
        println!("  {name:8}{}", found.unwrap_or_else(|error| error.to_string()));
    }
    println!("Device::best() is {}", Device::best());
}
