// Tells the autograd engine of one CUDA device with one stream; it would otherwise ask the driver.
// This leans on torch's private ABI, so it is built for the torch at hand.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

using namespace c10;

namespace {

const Device device(DeviceType::CUDA, 0);
const Stream stream(Stream::DEFAULT, device);

struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device exchangeDevice(Device) const override { return device; }
  Device getDevice() const override { return device; }
  Stream getStream(Device) const noexcept override { return stream; }
  Stream getDefaultStream(Device) const override { return stream; }
  Stream exchangeStream(Stream) const noexcept override { return stream; }
} guard;

const impl::DeviceGuardImplInterface* real_guard;
void** real_vtable;
void* vtable[130];  // two header words, then room for all of CUDAHooks' methods

void**& hooks_vtable() { return *(void***)&at::detail::getCUDAHooks(); }

}  // namespace

extern "C" void install() {
  real_guard = impl::getDeviceGuardImpl(DeviceType::CUDA);
  impl::registerDeviceGuard(DeviceType::CUDA, &guard);
  // hasPrimaryContext refuses device 0 without a driver, so its entry in the vtable is replaced.
  real_vtable = hooks_vtable();
  std::memcpy(vtable, real_vtable - 2, sizeof vtable);
  auto method = &at::CUDAHooksInterface::hasPrimaryContext;
  std::size_t offset;
  std::memcpy(&offset, &method, sizeof offset);
  vtable[2 + (offset - 1) / sizeof(void*)] = (void*)+[](void*, DeviceIndex) { return true; };
  hooks_vtable() = vtable + 2;
}

extern "C" void uninstall() {
  impl::registerDeviceGuard(DeviceType::CUDA, real_guard);
  hooks_vtable() = real_vtable;
}
