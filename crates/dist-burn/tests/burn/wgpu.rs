//! The suite on wgpu. Where there is no GPU, Mesa's lavapipe gives wgpu a device in software.

#[cfg(feature = "wgpu")]
struct Wgpu;

#[cfg(feature = "wgpu")]
impl crate::nets::Place for Wgpu {
    fn device() -> burn::prelude::Device {
        burn::prelude::Device::wgpu(Default::default()).autodiff()
    }
}

#[cfg(feature = "wgpu")]
adapter_tests!(transformer, crate::nets::Transformer<crate::wgpu::Wgpu>:
    same_bits_on_any_ranks close_to_the_frameworks_own_loop
    segments_give_the_same_bits_on_any_layout resumes_exactly_after_a_kill
    a_step_moves_only_scalars_and_exchanged_shards_to_the_host);

#[cfg(not(feature = "wgpu"))]
#[test]
#[ignore = "system: needs the feature `wgpu`, and a Vulkan driver"]
fn the_suite() {
    panic!("this program was built without the feature `wgpu`");
}
