/**
 * A crash between charging and reporting it repeats this step. Give a real payment provider the order id as
 * its idempotency key.
 */
export async function charge(orderId: string): Promise<void> {
  console.log(`Charged the card for ${orderId}.`);
}

export async function confirm(orderId: string): Promise<void> {
  console.log(`Sent the confirmation for ${orderId}.`);
}
