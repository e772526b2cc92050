package order;

import io.temporal.activity.ActivityInterface;

/** The steps of an order that act on the world. */
@ActivityInterface
public interface Activities {
  /**
   * A crash between charging and reporting it repeats this step. Give a real payment provider the
   * order id as its idempotency key.
   */
  void charge(String orderId);

  void confirm(String orderId);

  final class Impl implements Activities {
    @Override
    public void charge(String orderId) {
      System.out.println("Charged the card for " + orderId + ".");
    }

    @Override
    public void confirm(String orderId) {
      System.out.println("Sent the confirmation for " + orderId + ".");
    }
  }
}
