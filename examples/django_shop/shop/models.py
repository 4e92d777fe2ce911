from django.db import models


class Order(models.Model):
    item = models.CharField(max_length=80)
    cents = models.PositiveIntegerField()


class Refund(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)  # not unique: nothing but quiesce keeps a second one out
    reason = models.TextField()
